"""What each ONNX op means in ours, one module for each family. `import_rules.lookup` imports them all."""
