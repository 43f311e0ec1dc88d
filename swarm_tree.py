"""The workspace tree: merges templates and overlays, and creates the directories that they describe.

Building a `Tree` only reads. `sync_workspaces` writes, and never deletes a user's file.
"""

import json
import os
import posixpath
import re
import shlex
import stat
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple, TypedDict

from swarm_agents import resolve_agent
from swarm_config import (
    JsonObject,
    TemplateOrigin,
    WorkspaceConfig,
    generate_config,
    read_config,
    set_enabled,
    validate_template,
)
from swarm_errors import SwarmError, build_unknown_workspace_error, format_suggestion
from swarm_paths import (
    CODE_DIRECTORY,
    CONFIG_PATH,
    DAEMON_FIFO_PATH,
    INPUT_FIFO_PATH,
    LINK_DIRECTORY_NAME,
    OVERLAY_BASE_PATH,
    OVERLAY_PATH,
    ROOT_LINK,
    ROOT_WORKSPACE,
    SELF_LINK,
    TEMPLATE_NAME,
    Root,
    get_parent_workspace,
    is_workspace_name,
    iterate_ancestors,
    normalize_workspace_path,
    read_file,
    remove_file,
    replace_file,
    write_file,
)
from swarm_rpc import decode_json
from swarm_validation import MAX_DOCUMENT_BYTES, JsoncDocument
lazy from swarm_process import locate_package_file

# A file that is younger than this can change again without a new timestamp.
_TIMESTAMP_RESOLUTION_S = 0.05
_WHOLE_SECOND_RESOLUTION_S = 2  # on a filesystem whose timestamps have no fraction
_INSTANCE_SUBDIRECTORIES = (".onlyne/channels/loopback", ".onlyne/run", ".onlyne/logs")
_IGNORE_ALL = b"*\n"
# In the project's git directory: the files of an empty repository, to which `.onlyne/.git` points.
_EMPTY_REPOSITORY_NAME = "onlyne-swarm"
_EMPTY_REPOSITORY_FILES = {"HEAD": b"ref: refs/heads/main\n", "config": b"[core]\n\tbare = true\n"}


class Layer(NamedTuple):
    """The values that one template or overlay sets."""

    label: str  # the file's path, relative to the root
    values: JsonObject


@dataclass(frozen=True, slots=True)
class Workspace:
    path: str  # in the tree, such as "planner/coder"
    directory: str
    config: WorkspaceConfig
    # The JSON that `config` was built from, and its layers from weakest to strongest.
    # Only `workspace show` uses them.
    values: JsonObject = field(default_factory=dict)
    layers: Sequence[Layer] = ()

    @property
    def name(self) -> str:
        return self.config.name

    @property
    def role(self) -> str:
        return self.config.role

    @property
    def back_edges(self) -> list[str]:
        return self.config.back_edges

    def get_working_directory(self, root: Root) -> str:
        """Return the directory in which a hop without a sandbox starts."""
        return root.path if self.config.runs_in_root else self.directory

    def list_sources(self) -> dict[str, str]:
        """Map the dotted name of each value to the label of the file that set it."""
        return {
            name: layer.label for layer in self.layers for name, _ in flatten_values(layer.values)
        }


class TreeSnapshot(TypedDict):
    """What a `Tree` was loaded from, as JSON values that do not depend on the root's path."""

    workspace_paths: list[str]
    files: dict[str, str]  # the content of each file, decoded as Latin-1, by its relative path


class Tree:
    """Every workspace of `root` by path, parents first.

    With `bare`, no template or overlay is read, so an invalid one raises no error. A template or
    a workspace that was deleted since the tree `previous` was loaded keeps its last version. With
    `snapshot`, the files are read from it instead of the disk, and sync overwrites no overlay.
    `on_progress` is called before each workspace is loaded.
    """

    def __init__(
        self,
        root: Root,
        *,
        bare: bool = False,
        previous: Tree | None = None,
        snapshot: TreeSnapshot | None = None,
        on_progress: Callable[[], None] = lambda: None,
    ) -> None:
        self.root = root
        self.is_bare = bare
        self.workspaces: dict[str, Workspace] = {}
        # The content of each file by path, or None for one that does not exist.
        self.template_files: dict[str, bytes | None] = {}
        self.overlay_files: dict[str, bytes | None] = {}  # with their base files
        self.stale_files: dict[str, bytes] = {}  # the content that sync must write, in this order
        self.edited_overlay_paths: set[str] = set()
        self._previous_files = previous.template_files if previous else {}
        self._snapshot = snapshot
        self._paths = dict.fromkeys(
            snapshot["workspace_paths"] if snapshot else root.list_workspace_paths()
        )
        if previous:
            self._paths |= dict.fromkeys(previous.workspaces)
        self.parents = {
            get_parent_workspace(path) for path in self._paths if path != ROOT_WORKSPACE
        }
        self._heritable_layers: dict[str, list[Layer]] = {}
        for path in self._paths:
            on_progress()
            if bare:
                config = WorkspaceConfig(name=path, agent=["false"])
                self.workspaces[path] = Workspace(path, root.get_workspace_directory(path), config)
            else:
                self.workspaces[path] = self._load_workspace(path)
        if snapshot:
            self.stale_files = {}  # the files on the disk may have later edits

    def take_snapshot(self) -> TreeSnapshot:
        """Return the workspace paths, templates and overlays that this tree was loaded from."""
        files = {
            self.root.make_relative(path): content.decode("latin-1")
            for path, content in (self.template_files | self.overlay_files).items()
            if content is not None
        }
        return {"workspace_paths": list(self.workspaces), "files": files}

    def _read_source(self, path: str) -> bytes | None:
        if self._snapshot is None:
            return _read_document(path)
        text = self._snapshot["files"].get(self.root.make_relative(path))
        return None if text is None else text.encode("latin-1")

    def find_workspace(self, name: str) -> Workspace:
        """Return the workspace that a user calls `name`, or raise `SwarmError`."""
        try:
            return self.workspaces[normalize_workspace_path(name)]
        except KeyError:
            raise build_unknown_workspace_error(name, self.workspaces) from None

    def _load_workspace(self, path: str) -> Workspace:
        """Merge the layers of the workspace `path`, whose parent must be loaded."""
        _validate_workspace_name(os.path.basename(path))
        template_layers: list[Layer] = []
        if path != ROOT_WORKSPACE:
            template_layers += self._heritable_layers[get_parent_workspace(path)]
        template_path = _get_template_path(self.root, path)
        template_content = self._read_source(template_path)
        if template_content is None:
            template_content = self._previous_files.get(template_path)
        self.template_files[template_path] = template_content
        if template_content is not None:
            template = JsoncDocument(template_content, self.root.make_relative(template_path))
            template_layers.append(self._build_layer(path, template, validate_template(template)))

        layers = template_layers
        values = _merge_workspace_layers(path, template_layers)
        if overlay_layer := self._load_overlay(path, values):
            layers = [*template_layers, overlay_layer]
            values = merge_layers(values, overlay_layer.values)

        # Children inherit no name, and no overlay other than the root's.
        self._heritable_layers[path] = [
            Layer(layer.label, {key: value for key, value in layer.values.items() if key != "name"})
            for layer in (layers if path == ROOT_WORKSPACE else template_layers)
        ]
        config = WorkspaceConfig.from_template(values)
        return Workspace(path, self.root.get_workspace_directory(path), config, values, layers)

    def _build_layer(self, path: str, document: JsoncDocument, values: JsonObject) -> Layer:
        """Resolve the references in `values` at the workspace `path`, before others inherit them."""

        def find_workspace_path(key: str, reference: str) -> str:
            if target := self._resolve_reference(path, reference):
                return target
            suggestion = format_suggestion(reference.lstrip("./"), self._paths)
            raise document.build_error(
                (key,), f"unknown workspace {reference} in {key}; {suggestion}"
            )

        origin = TemplateOrigin(self.root.get_template_directory(path), find_workspace_path)
        return Layer(document.label, WorkspaceConfig.resolve_relative_paths(values, origin))

    def _resolve_reference(self, path: str, reference: str) -> str | None:
        """Return the path of the workspace that the workspace `path` calls `reference`, if any."""
        is_relative = ".." in reference.split("/")
        bases = [path] if is_relative else [ROOT_WORKSPACE, path, get_parent_workspace(path)]
        for base in bases:
            # In an absolute path, an excess ".." stops at the root.
            absolute_path = posixpath.normpath(f"/{base}/{reference}")
            target = normalize_workspace_path(absolute_path.lstrip("/"))
            if target in self._paths:
                return target
        return None

    def _load_overlay(self, path: str, template_values: JsonObject) -> Layer | None:
        """Return the user's edits to the overlay of `path`: its difference from its base file.

        If there are none, return None, and add both files to `stale_files` if they are outdated.
        """
        directory = self.root.get_workspace_directory(path)
        overlay_path = f"{directory}/{OVERLAY_PATH}"
        base_path = f"{directory}/{OVERLAY_BASE_PATH}"
        overlay_content = self._read_source(overlay_path)
        base_content = self._read_source(base_path) if self._snapshot else read_file(base_path)
        self.overlay_files |= {overlay_path: overlay_content, base_path: base_content}
        generated_content = _serialize_overlay(template_values)

        if overlay_content is not None and overlay_content not in (base_content, generated_content):
            self.edited_overlay_paths.add(overlay_path)
            overlay = JsoncDocument(overlay_content, self.root.make_relative(overlay_path))
            overlay_values = validate_template(overlay)
            if base_content is not None:
                base = JsoncDocument(base_content, self.root.make_relative(base_path))
                edits = diff_layers(validate_template(base), overlay_values)
                return self._build_layer(path, overlay, edits)
            base_values = self._infer_rust_overlay_base(path, template_values, overlay_values)
            edits = diff_layers(base_values, overlay_values)
            if edits or not _is_plain_json(overlay_content):  # only a user adds comments
                self.stale_files[base_path] = _serialize_overlay(base_values)
                return self._build_layer(path, overlay, edits)

        if overlay_content != generated_content:
            self.stale_files[overlay_path] = generated_content
        if base_content != generated_content:
            self.stale_files[base_path] = generated_content
        return None

    def _infer_rust_overlay_base(
        self, path: str, template_values: JsonObject, overlay_values: JsonObject
    ) -> JsonObject:
        """Return the values that the Rust scheduler, which keeps no base file, would have written."""
        base_values = dict(template_values)
        if ROOT_WORKSPACE in base_values.get("back_edges", ()):
            base_values["back_edges"] = [*base_values["back_edges"], ""]  # its path of the root
        # The Rust scheduler lets a workspace inherit `name`.
        ancestor_names = {
            workspace.name
            for workspace in self.workspaces.values()
            if workspace.path == ROOT_WORKSPACE or path.startswith(f"{workspace.path}/")
        }
        if overlay_values.get("name") in (ROOT_WORKSPACE, *ancestor_names):
            base_values["name"] = overlay_values["name"]
        return base_values


def _get_template_path(root: Root, workspace_path: str) -> str:
    return f"{root.get_template_directory(workspace_path)}/{TEMPLATE_NAME}"


def _read_document(path: str) -> bytes | None:
    """Return None if `path` does not exist. Raise `SwarmError` unless it is a readable file."""
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):  # opening a FIFO would block
            raise SwarmError(f"{path} is not a regular file; replace it with one")
        return read_file(path, MAX_DOCUMENT_BYTES + 1)
    except FileNotFoundError, NotADirectoryError:
        return None
    except OSError as error:
        raise SwarmError(f"cannot read {path}: {error.strerror}") from None


def _validate_workspace_name(name: str) -> None:
    is_reserved = name in (ROOT_LINK, SELF_LINK, LINK_DIRECTORY_NAME) or name.endswith("~")
    if is_reserved or not name.isprintable():
        raise SwarmError(
            f"the workspace name {name!r} is reserved or has invalid characters; "
            "rename its directory in .agents/.schedule"
        )


def _serialize_overlay(values: JsonObject) -> bytes:
    overlay_values = {"name": "", "role": "", "model": {}, "back_edges": [], **values}
    overlay_values.pop("env", None)  # even a literal value may be a secret
    text = json.dumps(overlay_values, indent=2, ensure_ascii=False) + "\n"
    return text.encode(errors="backslashreplace")


def _is_plain_json(content: bytes) -> bool:
    try:
        decode_json(content)
    except ValueError:
        return False
    return True


# Change detection


class ChangeTracker:
    """Detects a change of a file or directory from its status, without reading it."""

    def __init__(self) -> None:
        self._signatures: dict[str, int | None] = {}  # None for a missing file

    def has_changed(self, path: str) -> bool:
        """Return whether `path` may have changed since the last call."""
        try:
            status = os.stat(path)
        except OSError:
            has_changed = self._signatures.get(path, 0) is not None
            self._signatures[path] = None
            return has_changed
        signature = hash((status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
        if self._signatures.get(path) == signature:
            return False
        has_fraction = status.st_ctime_ns % 10**9
        resolution_s = _TIMESTAMP_RESOLUTION_S if has_fraction else _WHOLE_SECOND_RESOLUTION_S
        if abs(time.time() - status.st_ctime) > resolution_s:
            self._signatures[path] = signature
        else:
            self._signatures.pop(path, None)
        return True

    def forget(self, path: str) -> None:
        """Make the next call of `has_changed` return True, because `path` could not be read."""
        self._signatures.pop(path, None)

    def is_missing(self, path: str) -> bool:
        """Return whether the last call of `has_changed` did not find `path`."""
        return self._signatures.get(path, 0) is None


class TemplateWatcher:
    """Detects edits to the files that `tree` was loaded from. Create it after the sync of `tree`.

    A check costs three `stat` calls for each level of a workspace's path. A file is read only if
    its signature has changed. Deleting a template is no edit, because `git stash -u` or a branch
    switch may do that while hops still send tasks to the workspace.
    """

    def __init__(self, tree: Tree) -> None:
        self.workspace_paths = dict.fromkeys(tree.workspaces)  # and those that were added since
        self.deleted_template_paths: set[str] = set()
        self._tree = tree
        self._tracker = ChangeTracker()
        self._contents: dict[str, bytes | str | None] = {
            **tree.template_files,
            **tree.overlay_files,
        }
        self._sources_by_workspace: dict[str, list[tuple[str, str, str, str]]] = {}

    def detect_edits(
        self, workspace_paths: Iterable[str], on_progress: Callable[[], None] = lambda: None
    ) -> bool:
        """Return whether a source of one of `workspace_paths` has changed since the last call.

        `on_progress` is called between workspaces.
        """
        has_edit = False
        checked_paths = set()  # workspaces share their ancestors
        for index, workspace_path in enumerate(workspace_paths):
            if index:
                on_progress()
            for path, directory, template_path, overlay_path in self._list_sources(workspace_path):
                if path in checked_paths:
                    continue
                checked_paths.add(path)
                if self._tracker.has_changed(directory):
                    has_edit |= self._detect_new_children(path, directory)
                if self._tracker.has_changed(template_path):
                    has_edit |= self._detect_template_edit(template_path)
                if self._tracker.has_changed(overlay_path):
                    has_edit |= self._detect_overlay_edit(overlay_path)
        return has_edit

    def _list_sources(self, path: str) -> list[tuple[str, str, str, str]]:
        """Return the path, template directory, template and overlay of `path` and its ancestors."""
        if path not in self._sources_by_workspace:
            root = self._tree.root
            sources = []
            if path != ROOT_WORKSPACE:
                sources += self._list_sources(get_parent_workspace(path))
            directory = root.get_template_directory(path)
            overlay_path = f"{root.get_workspace_directory(path)}/{OVERLAY_PATH}"
            sources.append((path, directory, _get_template_path(root, path), overlay_path))
            self._sources_by_workspace[path] = sources
        return self._sources_by_workspace[path]

    def _detect_new_children(self, workspace_path: str, directory: str) -> bool:
        prefix = "" if workspace_path == ROOT_WORKSPACE else f"{workspace_path}/"
        _, child_names, _ = next(os.walk(directory), ("", [], []))
        if all(
            prefix + name in self.workspace_paths for name in filter(is_workspace_name, child_names)
        ):
            return False
        self.workspace_paths |= dict.fromkeys(self._tree.root.list_workspace_paths())
        return True

    def _detect_template_edit(self, path: str) -> bool:
        has_changed = self._update_content(path)
        if self._contents[path] is None and self._tree.template_files.get(path) is not None:
            self.deleted_template_paths.add(path)
            return False
        self.deleted_template_paths.discard(path)
        return has_changed

    def _detect_overlay_edit(self, path: str) -> bool:
        has_changed = self._update_content(path)
        if has_changed and self._contents[path] is None:  # this undoes the user's edits, if any
            # If config.toml is missing too, the directory was cleaned, and a sync restores both.
            config_path = path.removesuffix(OVERLAY_PATH) + CONFIG_PATH
            return path in self._tree.edited_overlay_paths and os.path.exists(config_path)
        return has_changed

    def _update_content(self, path: str) -> bool:
        previous_content = self._contents.get(path)
        try:
            self._contents[path] = _read_document(path)
        except SwarmError as error:
            self._contents[path] = str(error)
            self._tracker.forget(path)
        return self._contents[path] != previous_content


# Layers


def _merge_workspace_layers(path: str, layers: Sequence[Layer]) -> JsonObject:
    values: JsonObject = {"name": os.path.basename(path)}
    for layer in layers:
        values = merge_layers(values, layer.values)
    return values


def merge_layers(base: JsonObject, override: JsonObject) -> JsonObject:
    """Merge objects by key, take the union of `back_edges`, and otherwise prefer `override`."""
    merged = dict(base)
    for key, value in override.items():
        if key == "back_edges":
            merged[key] = sorted({*base.get(key, ()), *value})
        elif isinstance(value, dict):
            merged[key] = {**base.get(key, {}), **value}
        else:
            merged[key] = value
    return merged


def diff_layers(base: JsonObject, edited: JsonObject) -> JsonObject:
    """Return the values that `edited` changes in `base` or adds to it."""
    edits: JsonObject = {}
    for key, value in edited.items():
        if key == "back_edges":
            if added_edges := [edge for edge in value if edge not in base.get(key, ())]:
                edits[key] = added_edges
        elif isinstance(value, dict):
            base_object = base.get(key, {})
            if changed := {name: v for name, v in value.items() if base_object.get(name) != v}:
                edits[key] = changed
        elif base.get(key) != value:
            edits[key] = value
    return edits


def flatten_values(values: JsonObject) -> Iterator[tuple[str, object]]:
    """Yield each value with its dotted name. Each back edge is separate, as `back_edges[path]`."""
    for key, value in values.items():
        if key == "back_edges":
            for edge in value:
                yield f"{key}[{edge}]", edge
        elif isinstance(value, dict):
            for name, item in value.items():
                yield f"{key}.{name}", item
        else:
            yield key, value


# Sync


class OrphanReport(TypedDict):
    orphans: list[str]  # the instances that have no template
    dangling: list[str]  # the dangling symlinks in `onlyne_in`


class SyncReport(OrphanReport):
    created: list[str]
    workspaces: int


def sync_workspaces(
    tree: Tree,
    saved_configs: Mapping[str, bytes] = {},
    *,
    allows_invalid_configs: bool = False,
    on_progress: Callable[[], None] = lambda: None,
) -> SyncReport:
    """Create or update the directory, overlay and links of each workspace in `tree`.

    A missing config.toml gets its content from `saved_configs`, by workspace path, or the default.
    With `allows_invalid_configs`, an invalid one that has saved content raises no error.
    `on_progress` is called between workspaces.
    """
    root = tree.root
    for directory in (root.state_directory, root.instances_directory, root.links_directory):
        _create_private_directory(directory)
    for directory in (root.hops_directory, root.runs_directory, root.spool_directory):
        os.makedirs(directory, exist_ok=True)
    _write_command_shims(root)
    created_paths = []
    for workspace in tree.workspaces.values():
        on_progress()
        saved_config = saved_configs.get(workspace.path)
        if _create_instance(workspace, saved_config):
            created_paths.append(workspace.path)
        else:
            _enable_by_default(workspace, saved_config if allows_invalid_configs else None)
    _write_overlays(tree, on_progress)
    protect_from_git_clean(tree, on_progress)
    for workspace in tree.workspaces.values():
        on_progress()
        link_fifo(tree, workspace)
        resolve_agent(workspace).prepare_workspace(root, workspace)
        if workspace.path != ROOT_WORKSPACE:
            _replace_symlink(f"{workspace.directory}/{LINK_DIRECTORY_NAME}", root.links_directory)
    return {
        "created": created_paths,
        **find_orphans_and_dangling_links(tree),
        "workspaces": len(tree.workspaces),
    }


def _write_overlays(tree: Tree, on_progress: Callable[[], None]) -> None:
    """Write the outdated overlays once, and restore any that was deleted since `tree` was loaded."""
    for path, content in tree.stale_files.items():
        on_progress()
        replace_file(path, content)
    tree.overlay_files |= tree.stale_files
    tree.stale_files = {}
    for path, loaded_content in tree.overlay_files.items():
        on_progress()
        if loaded_content is not None and not os.path.lexists(path):
            replace_file(path, loaded_content)


def find_orphans_and_dangling_links(tree: Tree) -> OrphanReport:
    links_directory = tree.root.links_directory
    dangling_links = [
        f"{directory}/{name}".removeprefix(f"{links_directory}/")
        for directory, _, names in os.walk(links_directory)
        for name in names
        if not os.path.exists(f"{directory}/{name}")
    ]
    return {"orphans": sorted(_iterate_orphans(tree)), "dangling": sorted(dangling_links)}


def _iterate_orphans(tree: Tree) -> Iterator[str]:
    for path in tree.workspaces:
        prefix = "" if path == ROOT_WORKSPACE else f"{path}/"
        directory = f"{tree.root.instances_directory}/{prefix}"
        if not os.path.isdir(directory):
            continue
        for name in os.listdir(directory):
            if prefix + name not in tree.workspaces and os.path.isdir(f"{directory}{name}/.onlyne"):
                yield prefix + name


def _create_private_directory(directory: str) -> None:
    """Create `directory` with mode 0700, and make git ignore it."""
    os.makedirs(directory, exist_ok=True)
    os.chmod(directory, 0o700)
    if not os.path.exists(f"{directory}/.gitignore"):
        replace_file(f"{directory}/.gitignore", _IGNORE_ALL)


def protect_from_git_clean(tree: Tree, on_progress: Callable[[], None] = lambda: None) -> None:
    """Make each `.onlyne/` a nested repository, which `git clean -xfd` does not delete.

    Its `.git` is a file that points into the project's git directory, as in a submodule. So it
    stops being valid together with the exclude pattern that keeps `git add -A` from rejecting it.
    """
    root = tree.root
    with suppress(OSError):  # the repository may be read-only
        repository_path = _create_empty_repository(root)
        for workspace in tree.workspaces.values():
            on_progress()
            state_directory = f"{workspace.directory}/.onlyne"
            gitfile_path = f"{state_directory}/.git"
            if os.path.isdir(gitfile_path):  # the user's own repository
                continue
            content = read_file(gitfile_path) or b""
            is_generated = content.endswith(f"/{_EMPTY_REPOSITORY_NAME}\n".encode())
            if content and not is_generated:  # the user's own submodule or worktree
                continue
            if repository_path:
                target = os.path.relpath(repository_path, os.path.realpath(state_directory))
                if content != (expected_content := os.fsencode(f"gitdir: {target}\n")):
                    replace_file(gitfile_path, expected_content)
            elif is_generated:
                remove_file(gitfile_path)


def _create_empty_repository(root: Root) -> str | None:
    """Create the target of `.onlyne/.git`, exclude `.onlyne/` and `.ws/`, and return its path.

    Return None if `root` is in no repository, or if the user wants git to track files in `.onlyne/`.
    """
    location = find_git_repository(root.path)
    if location is None or read_file(f"{root.state_directory}/.gitignore") != _IGNORE_ALL:
        return None
    if not os.path.exists(f"{root.state_directory}/.git"):
        config_path = os.fsencode(
            os.path.relpath(f"{root.path}/{CONFIG_PATH}", location.top_directory)
        )
        index_entry = len(config_path).to_bytes(2) + config_path + b"\0"
        if index_entry in (read_file(f"{location.git_directory}/index") or b""):
            return None
    for directory in (root.state_directory, root.instances_directory):
        relative_path = os.path.relpath(directory, location.top_directory)
        add_git_exclude(location, "/" + re.sub(r"[\\*?[]", r"\\\g<0>", relative_path) + "/")
    repository_path = f"{location.common_directory}/{_EMPTY_REPOSITORY_NAME}"
    for name in ("objects", "refs"):
        os.makedirs(f"{repository_path}/{name}", exist_ok=True)
    for name, content in _EMPTY_REPOSITORY_FILES.items():
        if read_file(f"{repository_path}/{name}") != content:
            replace_file(f"{repository_path}/{name}", content, 0o644)
    return repository_path


class RepositoryLocation(NamedTuple):
    top_directory: str  # of the working tree
    git_directory: str
    common_directory: str  # the git directory that all linked worktrees share


def find_git_repository(path: str) -> RepositoryLocation | None:
    """Return the repository that contains the directory `path`, without starting git."""
    for top_directory in (path, *iterate_ancestors(path)):
        git_directory = f"{top_directory}/.git"
        if os.path.isfile(git_directory):
            target = (read_file(git_directory) or b"").removeprefix(b"gitdir: ").rstrip(b"\r\n")
            git_directory = os.path.join(top_directory, os.fsdecode(target))
        if os.path.isfile(f"{git_directory}/HEAD"):
            target = (read_file(f"{git_directory}/commondir") or b"").rstrip(b"\r\n")
            common_directory = os.path.join(git_directory, os.fsdecode(target))
            return RepositoryLocation(
                top_directory, git_directory, os.path.realpath(common_directory)
            )
    return None


def add_git_exclude(location: RepositoryLocation, pattern: str) -> None:
    """Append `pattern` to the repository's `info/exclude`, unless it is there."""
    exclude_path = f"{location.common_directory}/info/exclude"
    content = read_file(exclude_path) or b""
    line = os.fsencode(pattern)
    if line not in content.splitlines():
        os.makedirs(os.path.dirname(exclude_path), exist_ok=True)
        separator = b"" if content.endswith(b"\n") else b"\n"
        write_file(exclude_path, separator + line + b"\n", 0o644, os.O_CREAT | os.O_APPEND)


def _write_command_shims(root: Root) -> None:
    """Write the `onlyne-swarm` on a hop's PATH, which runs the same code as this process.

    The script outside the root works while the root is moved or `.onlyne/` is missing. It prefers
    the one inside, which has the code of the current scheduler even for an adopted hop.
    """
    lines = [
        f"entry={shlex.quote(locate_package_file('onlyne_swarm.py'))}",
        f'[ -e "$entry" ] || entry={shlex.quote(f"{CODE_DIRECTORY}/onlyne_swarm.py")}',
        # A hop's own PYTHONPATH could shadow our modules.
        f"export PYTHONPATH={shlex.quote(os.environ.get('PYTHONPATH', ''))}",
        f'exec {shlex.quote(sys.executable)} "$entry" "$@"\n',
    ]
    _write_script(root.command_shim, lines)
    if (external_path := f"{root.bin_directory}/onlyne-swarm") != root.command_shim:
        quoted_path = shlex.quote(root.command_shim)
        _write_script(external_path, [f"[ -r {quoted_path} ] && command . {quoted_path}", *lines])


def _write_script(path: str, lines: Sequence[str]) -> None:
    script = os.fsencode("\n".join(["#!/bin/sh", *lines]))
    if read_file(path) != script:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        replace_file(path, script, 0o700)


def _create_instance(workspace: Workspace, saved_config: bytes | None) -> bool:
    """Create whatever is missing in the directory of `workspace`, and return whether it is new."""
    directory = workspace.directory
    for subdirectory in _INSTANCE_SUBDIRECTORIES:
        if not os.path.isdir(f"{directory}/{subdirectory}"):
            os.makedirs(f"{directory}/{subdirectory}", exist_ok=True)
    fifo_path = f"{directory}/{INPUT_FIFO_PATH}"
    if not os.path.lexists(fifo_path):
        os.mkfifo(fifo_path, 0o600)
    config_path = f"{directory}/{CONFIG_PATH}"
    if not os.path.exists(config_path):
        name = "swarm-root" if workspace.path == ROOT_WORKSPACE else "swarm-node"
        replace_file(config_path, saved_config or generate_config(name))
        return True
    return False


def _enable_by_default(workspace: Workspace, fallback_config: bytes | None) -> None:
    if "enabled" not in read_config(workspace.directory, fallback_config).get("swarm", {}):
        set_enabled(workspace.directory, True)


def get_link_name(tree: Tree, path: str) -> str:
    """Return the path, relative to `onlyne_in`, of the link to the FIFO of the workspace `path`."""
    if path == ROOT_WORKSPACE:
        return ROOT_LINK
    return f"{path}/{SELF_LINK}" if path in tree.parents else path


def link_fifo(tree: Tree, workspace: Workspace, fifo_path: str | None = None) -> None:
    """Point the `onlyne_in` link of `workspace` at `fifo_path`.

    The default is the input FIFO, unless the channel has linked the FIFO that it uses with a daemon.
    """
    link_path = f"{tree.root.links_directory}/{get_link_name(tree, workspace.path)}"
    parent_directory = os.path.dirname(link_path)
    if os.path.islink(parent_directory):  # the link of a workspace that had no children
        os.unlink(parent_directory)
    os.makedirs(parent_directory, exist_ok=True)
    if not fifo_path:
        daemon_fifo_path = f"{workspace.directory}/{DAEMON_FIFO_PATH}"
        if os.path.islink(link_path) and os.readlink(link_path) == daemon_fifo_path:
            return
        fifo_path = f"{workspace.directory}/{INPUT_FIFO_PATH}"
    _replace_symlink(link_path, fifo_path)


def _replace_symlink(link_path: str, target: str) -> None:
    """Atomically point `link_path` at `target`. Any other kind of file there is renamed."""
    try:
        mode = os.lstat(link_path).st_mode
    except FileNotFoundError:
        os.symlink(target, link_path)
        return
    if not stat.S_ISLNK(mode):
        _rename_to_backup(link_path)
    elif os.readlink(link_path) == target:
        return
    temporary_path = f"{link_path}.{os.getpid()}.tmp"
    os.symlink(target, temporary_path)
    os.replace(temporary_path, link_path)


def _rename_to_backup(path: str) -> None:
    """Append `~` to `path` until it is unique. No workspace name can end with `~`."""
    backup_path = f"{path}~"
    while os.path.lexists(backup_path):
        backup_path += "~"
    os.rename(path, backup_path)
