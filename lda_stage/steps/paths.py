"""The resolution of the input, output, cache and model paths of a config."""

from lda_stage.config import Config
from lda_stage.dataset.fragments import Dataset
from lda_stage.dataset.table_detection import require_path_outside_tables
from lda_stage.errors import ConfigError
from lda_stage.filesystem import StoragePath, parse_path
from lda_stage.model import Model
from lda_stage.output.cache import CacheDirectory
from lda_stage.output.directory import OutputDirectory
from lda_stage.output.model_files import PathLike, load, read_model
from lda_stage.output.runs import RunDirectory
from lda_stage.tables.opening import open_dataset

ModelSource = Model | PathLike | None  # None selects the `fitted` model of the output


def open_input(config: Config) -> Dataset:
    dataset = open_dataset(config.input, [get_output_path(config), get_cache_path(config)])
    require_path_outside_tables(get_output_path(config))
    return dataset


def get_output_path(config: Config) -> StoragePath:
    return parse_path(config.output.path, config.output.storage_options)


def get_cache_path(config: Config) -> StoragePath:
    output = config.output
    return parse_path(output.cache, output.storage_options) if output.cache else get_output_path(config) / "cache"


def get_cache_directory(config: Config, cache_name: str) -> CacheDirectory:
    return CacheDirectory(get_cache_path(config) / cache_name)


def resolve_model(model_source: ModelSource, config: Config, output: OutputDirectory) -> Model:
    if isinstance(model_source, Model):
        return model_source
    if model_source is not None:
        return load(model_source, statistics=True, storage_options=config.output.storage_options)
    if output.state.fitted is None:
        raise ConfigError(f"{output.path} has no fitted model yet. Run fit first, or specify a model with --model.")
    return read_model(RunDirectory(output.path, output.state.fitted).path)
