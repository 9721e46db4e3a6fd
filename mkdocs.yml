site_name: unfreeze
site_dir: build/site
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false
hooks:
  - tools/docs_links.py
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_root_heading: true
            show_source: false
            separate_signature: false
            filters: ["!^_"]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - index.md
  - install.md
  - guide.md
  - How to:
      - how-to/finetune.md
      - how-to/finetune-tasks.md
      - how-to/finetune-data.md
      - how-to/quantization.md
      - how-to/language.md
      - how-to/tflite.md
      - how-to/keras.md
      - how-to/commands.md
      - how-to/training.md
      - how-to/fitting.md
      - how-to/tuning.md
      - how-to/editing.md
      - how-to/derivatives.md
      - how-to/attribution.md
      - how-to/pictures.md
      - how-to/frameworks.md
      - how-to/gpu.md
  - Reference:
      - reference/api.md
      - reference/ops.md
      - reference/numerics.md
      - reference/onnx.md
      - reference/onnx-export.md
      - reference/tensorflow.md
      - reference/samediff-files.md
      - reference/samediff.md
      - reference/ufz.md
      - reference/files.md
      - reference/alternatives.md
  - Internals:
      - internals/architecture.md
      - internals/performance.md
      - internals/reliability.md
      - internals/onnx-models.md
  - changelog.md
