"""What a model can be tuned to do. This file loads no task, so that `--help` stays quick."""

TASKS = {
    "classification": "unfreeze.finetune.tasks.classification:Classification",
    "regression": "unfreeze.finetune.tasks.regression:Regression",
}
"""By their names in `--task` and in a description. Without `--task`, the last that suits the labels is taken."""
