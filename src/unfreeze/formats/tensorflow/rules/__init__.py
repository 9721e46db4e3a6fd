"""What each TensorFlow op means in ours, one module for each family. `source.RULES` imports them all."""
