"""What the package offers by name, and the direction of the imports that the linter cannot see."""

import ast
import re
from pathlib import Path

import pytest

import pyobjstore

PACKAGE = Path(pyobjstore.__file__).parent

# A name added here is a promise: later releases must keep it working.
PUBLIC = {
    "": """
        BuildError Draft Error Executor Explanation FrameDraft Group InvalidArgumentError NameTakenError
        ObjectInfo ObjectNotFoundError PackedList Pickler Ref Registry RegistryError RemoteError
        ResourceError SerializationError Serialized SharedArray SharedFunction Stats Store StoreError
        StoreFullError StoreInfo WaitTimeoutError WorkerDiedError c_library check create delete describe
        deserialize explain find get get_include get_or_put job_store limits load names put register_type
        save serialize serve share stats stores trim wait Queue ShutDown allocating
    """,
    "cli": "main",
    "collective": "Group",
    "datasets": "Explanation PackedList Part SharedArray explain load save",
    "errors": """
        BuildError Error ExperimentError ExperimentExistsError ExperimentNotFoundError InvalidArgumentError
        NameTakenError NoBestTrialError ObjectNotFoundError RegistryError RemoteError ResourceError
        SerializationError StoreError StoreFullError TransferError TrialError WaitTimeoutError
        WorkerDiedError
    """,
    "joblib": "register",
    "limits": """
        MemoryCgroup cpu_count filesystem_type format_size is_in_ram memory_cgroup memory_limit parse_size
        ram_size
    """,
    "ops": "CacheEntry Library build default_cache_dir list_cache load load_inline loadable_path prune_cache",
    "origins": """
        Endpoint HOST_MAX Source Token WEAK_PREFIX announce copy_name decode encode machine_store withdraw
        serving_endpoint
    """,
    "registry": "Registry",
    "remote": "Server TransferError end_tickets exists fetch fetch_all serve take_tickets",
    "tensorflow": "delete from_store load to_store",
    "torch": "CachedDataset DataLoader allreduce_hook",
    "trials": """
        CurrentTrial DEFAULT_PARENT ExperimentError ExperimentExistsError ExperimentNotFoundError
        NoBestTrialError OptunaSearch Population Record Results Trial TrialError current last_checkpoint
        load report run Files optimize
    """,
    "trials/lightning": "ReportCallback",
    "trials/transformers": "ReportCallback",
}


def modules():
    for path in sorted(PACKAGE.rglob("*.py")):
        yield path.relative_to(PACKAGE).with_suffix("").as_posix().removesuffix("__init__").strip("/"), path


def public_names(path):
    """`__all__`, or else what the module defines. Read from its source, which needs no optional package."""
    names = set()
    for statement in ast.parse(path.read_text()).body:
        targets = getattr(statement, "targets", [getattr(statement, "target", None)])
        assigned = {target.id for target in targets if isinstance(target, ast.Name)}
        if "__all__" in assigned:
            return set(ast.literal_eval(statement.value))
        names |= assigned | {getattr(statement, "name", "_")}
    return {name for name in names if not name.startswith("_")}


def test_every_other_module_is_private():
    assert {name for name, _ in modules() if not re.search("(^|/)_", name)} == set(PUBLIC)


@pytest.mark.parametrize("module", PUBLIC)
def test_a_public_module_has_exactly_its_names(module):
    assert public_names(dict(modules())[module]) == set(PUBLIC[module].split())


def test_an_import_by_string_points_down_too():
    settings = (Path(__file__).parent.parent / "pyproject.toml").read_text()
    layers = re.findall('"(.*)"', re.search(r"^layers = \[(.*?)\]", settings, re.M | re.S)[1])
    depths = {name: depth for depth, layer in enumerate(layers) for name in re.findall(r"\w+", layer)}
    edges = {
        (name.partition("/")[0], target)
        for name, path in modules()
        if name  # the package itself is above every layer
        for target in re.findall(r'module\(\s*f?"pyobjstore\.(\w+)', path.read_text())
    }
    assert ("_store", "_codecs") in edges
    assert [
        (source, target) for source, target in edges if source != target and depths[source] >= depths[target]
    ] == []
