"""Every recipe, by the name that `megatrain recipe` takes and that checkpoints store."""

from megatrain.recipes.contract import Recipe
from megatrain.recipes.memory_gan import config as memory_gan
from megatrain.recipes.prior import config as prior
from megatrain.recipes.regression import config as regression
from megatrain.recipes.tacotron import config as tacotron
from megatrain.recipes.voice_conversion import config as voice_conversion
from megatrain.recipes.vqvae import config as vqvae

RECIPES: dict[str, Recipe] = {
    "vqvae": vqvae.RECIPE,
    "prior": prior.RECIPE,
    "tacotron": tacotron.RECIPE,
    "voice-conversion": voice_conversion.RECIPE,
    "memory-gan": memory_gan.RECIPE,
    "regression": regression.RECIPE,
}
