"""The job's settings, validated once when they are loaded. No module here imports a numerical library."""

from lda_stage.config.loader import ConfigSource, load_config
from lda_stage.config.schema import Config

__all__ = ["Config", "ConfigSource", "load_config"]
