"""From files of examples to a model's feeds, and from its scores to labels. Private: this serves the command line.

`data` has a file for each modality, `tasks` one for each thing to learn, and `recipe` joins one of each to a model.
Functions that make a choice take `say`, which gets one line about each. Bad data raises `DataError`.
"""
