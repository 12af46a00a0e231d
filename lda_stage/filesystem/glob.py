"""Glob matching, one directory at a time. Python's `glob` skips an unreadable directory, which would lose its rows."""

from collections.abc import Callable
from fnmatch import fnmatchcase

from lda_stage.filesystem.path import FileInfo, NameFilter, StoragePath

DANGLING_LINK = "dangling"  # the `FileInfo.version` of a link whose target does not exist


def match_glob[P: StoragePath](
    directory: P,
    pattern: str,
    is_excluded: NameFilter,
    stat_child: Callable[[P], FileInfo | P | None],
    ancestors: tuple[P, ...] = (),
) -> list[FileInfo | StoragePath]:
    """Return the files and directories below `directory` that match `pattern`, and dangling links that could match.

    `stat_child` returns a FileInfo for a file, and its argument for a directory. `ancestors` contains the resolved
    directories that the recursion has entered, so that `**` does not follow a link cycle.
    """
    segment, _, remaining_pattern = pattern.partition("/")
    is_recursive = segment == "**"
    if is_recursive and not remaining_pattern:
        return [directory]
    matches = match_glob(directory, remaining_pattern, is_excluded, stat_child, ancestors) if is_recursive else []
    ancestors = (*ancestors, directory.resolve())
    children = (directory / name for name in directory.list_names())
    decoded_names = {child: child.relative_to(directory).lstrip("/") for child in children}
    matching_children = [
        child
        for child, name in decoded_names.items()
        if (name == segment or fnmatchcase(name, segment)) and not is_excluded(name)
    ]
    child_pattern = pattern if is_recursive else remaining_pattern
    for child in directory.map_concurrently(stat_child, matching_children):
        if isinstance(child, FileInfo):
            if not remaining_pattern or child.version == DANGLING_LINK:
                matches.append(child)
        elif child is None or (is_recursive and child.resolve() in ancestors):
            continue
        elif remaining_pattern:
            matches += match_glob(child, child_pattern, is_excluded, stat_child, ancestors)
        else:
            matches.append(child)
    return matches
