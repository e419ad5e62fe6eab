"""`jaxinput fit-normalizer`."""

import click

from jaxinput.cli.config_options import ConfigChoice, config_options
from jaxinput.cli.options import Data, data_options
from jaxinput.errors import ConfigError


@click.command("fit-normalizer")
@config_options(default="gansynth")
@data_options(required=False)
def command(config: ConfigChoice, data: Data | None) -> None:
    """Fit a spectrogram normalizer ahead of training, and store it as GANSynth does.

    CONFIG, by default the preset gansynth, is the one that training will use. It or --set must give
    data_normalizer and train_root_dir. With --set on_error=skip, unreadable records are left out.
    """
    # These import JAX, which `--help` need not wait for.
    from jaxinput.normalizers import ChannelNormalizer, FrequencyNormalizer
    from jaxinput.recipes.spectrogram import Spectrogram

    resolved = config.resolve(data)
    recipe = resolved.recipe
    if not isinstance(recipe, Spectrogram):
        raise ConfigError(f"{config.name} makes no spectrograms. Give a config with `recipe: Spectrogram`.")
    normalizer = recipe.normalizer
    if not isinstance(normalizer, ChannelNormalizer | FrequencyNormalizer):
        raise ConfigError(
            f"The normalizer of {config.name} needs no fitting. For one that does, add "
            f"--set train_root_dir=DIR --set data_normalizer={FrequencyNormalizer.upstream_name} "
            f"(or {ChannelNormalizer.upstream_name})."
        )
    if normalizer.exists():
        normalizer.load()  # A damaged or missing table must not pass as done.
        click.echo(f"{normalizer.path} is fitted already. To fit again, delete {normalizer.marker}")
        return
    on_error = resolved.loader_options.get("on_error", "raise")
    recipe.fit_normalizer(resolved.open_source(), on_error=on_error, process_index=0)
    click.echo(f"Wrote {normalizer.path}")
