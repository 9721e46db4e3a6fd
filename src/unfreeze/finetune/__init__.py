"""From files of examples to a model's feeds, and from its scores to labels. Private: this serves the command line.

    examples = reading.read_examples(graph, [path], text=column, tokenizer=file)  # a table, .npz, images or folders
    examples = reading.text_examples(graph, ["some text"], tokenizer=file)
    len(examples), examples.names, examples.feeds(rows), examples.batches(32)
    description = Description.of(graph)  # None unless `unfreeze finetune` wrote the model
    description.predictions(scores)  # label names, or the values of a regression

A stored description says how examples are encoded. Without one, that is told from the model's inputs. Functions that
make a choice take `say`, which gets one line about each. Bad data raises `DataError`.
"""
