"""What a model can be tuned to do. This file loads no task, so that `--help` stays quick."""

TASKS = {
    "classification": "unfreeze.finetune.tasks.classification:Classification",
    "regression": "unfreeze.finetune.tasks.regression:Regression",
    "multilabel": "unfreeze.finetune.tasks.multilabel:Multilabel",
    "pairs": "unfreeze.finetune.tasks.pairs:Pairs",
    "tokens": "unfreeze.finetune.tasks.tokens:Tokens",
    "segmentation": "unfreeze.finetune.tasks.segmentation:Segmentation",
}
"""By their names in `--task` and in a description. Without `--task`, the last that suits the data is taken."""
