"""TensorFlow GraphDefs and SavedModels, read without TensorFlow."""
