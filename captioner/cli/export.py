"""The `export` command."""

from collections.abc import Sequence
from pathlib import Path

from absl import flags

from captioner.cli.arguments import parse_flags, require_flags
from captioner.errors import InputError
from captioner.io.console import log_info


def run_export_command(arguments: Sequence[str]) -> None:
    """Writes a fine-tuned pretrained model as a directory that `transformers` loads.

    captioner eval export --checkpoint=runs/pretrained --out=my-captioner
    """
    flag_values = flags.FlagValues()
    flags.DEFINE_string("checkpoint", None, "A workdir, a stage, or one step.", flag_values)
    flags.DEFINE_string("out", None, "The output directory, which must not exist.", flag_values)
    flags.DEFINE_string("base", None, "The base model's path, if it has moved.", flag_values)
    parse_flags(flag_values, arguments, run_export_command.__doc__ or "")
    require_flags(flag_values, "checkpoint", "out")

    from captioner import checkpoints
    from captioner.checkpoints.backfill import backfill_training_digest
    from captioner.checkpoints.export import export_checkpoint
    from captioner.checkpoints.pretrained import override_inference_settings

    checkpoint = checkpoints.load(flag_values.checkpoint)
    if not checkpoint.config.model.is_pretrained:
        raise InputError(f"{flag_values.checkpoint} was not fine-tuned from a pretrained model.")
    if flag_values.base:
        checkpoint = override_inference_settings(checkpoint, base=flag_values.base)
    export_checkpoint(backfill_training_digest(checkpoint), Path(flag_values.out))
    log_info(f"Wrote {flag_values.out}. Its prompt is: {checkpoint.config.model.prompt}")
