"""ls, rm and check."""

from __future__ import annotations

import functools
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import pyobjstore
from pyobjstore import InvalidArgumentError, ObjectInfo, ObjectNotFoundError, Ref, Store, StoreError
from pyobjstore.cli._output import ROWS_SHOWN, Answer, counted, left_out, table
from pyobjstore.limits import format_size

_ID_SHOWN = 6
_HOLDERS_SHOWN = 4


def list_stores(options: Namespace) -> Answer:
    stores, errors = _select(options.store)
    limit = None if options.all or options.json else ROWS_SHOWN
    listings = []
    for store in stores:
        try:
            listings.append(_listing(store, limit))
        except StoreError as error:  # no reason to hide the others
            if not store.destroyed:
                errors[_label(store)] = str(error)
    unreadable = [{"name": name, "error": error, "objects": []} for name, error in errors.items()]

    def lines() -> Iterator[str]:
        for index, listing in enumerate(listings):
            yield from [""] * bool(index) + _listing_lines(listing)
        yield from (f"{name}: {error}" for name, error in errors.items())
        if not listings and not errors:
            yield "No stores. A job's store lasts only as long as the job's processes."

    return Answer(listings + unreadable, lines(), failed=bool(errors))


def remove(options: Namespace) -> Answer:
    if options.destroy == bool(options.names or options.ids or options.stranded):
        raise InvalidArgumentError("say what to remove: objects (names, --id or --stranded), or --destroy")
    stores, errors = _select(options.store)
    if errors:
        raise StoreError(errors[options.store])
    (store,) = stores
    label = _label(store)
    if options.destroy:
        if store.info().name is None:
            raise InvalidArgumentError(f"store {label} belongs to a running job, and ends when that job does")
        store.destroy()
        return Answer({"destroyed": label}, [f"Destroyed store {label}."])
    refs = _chosen_objects(store, options)
    deleted = [ref for ref in refs if _delete(store, ref)]
    nbytes = sum(ref.nbytes for ref in deleted)
    summary = f"Deleted {counted(len(deleted), 'object')} ({format_size(nbytes)}) from store {label}."
    return Answer({"deleted": len(deleted), "nbytes": nbytes}, [summary])


def check(options: Namespace) -> Answer:
    stores, unopened = _select(options.store)
    errors: dict[str, str | None] = {_label(store): _fault(store) for store in stores} | unopened
    data = [{"store": label, "ok": error is None, "error": error} for label, error in errors.items()]
    lines = [f"{label}: {error or 'ok'}" for label, error in errors.items()] or ["No stores to check."]
    return Answer(data, lines, failed=any(errors.values()))


def _select(wanted: str | None) -> tuple[list[Store], dict[str, str]]:
    """The stores wanted, and why some would not open. Store(name) would create a mistyped one."""
    errors: dict[str, str] = {}
    stores = pyobjstore.stores(on_error=lambda name, error: errors.update({name: str(error)}))
    # A destroyed store can still be found while some process has it open. That is no fault.
    stores = [store for store in stores if not store.destroyed]
    if wanted is None:
        return stores, errors
    if wanted in errors:
        return [], {wanted: errors[wanted]}
    matches = [store for store in stores if store.info().name == wanted]
    if not matches and len(wanted) >= _ID_SHOWN:
        matches = [store for store in stores if store.info().id.startswith(wanted)]
    if len(matches) > 1:
        raise InvalidArgumentError(
            f"{len(matches)} stores' ids start with {wanted}: `ls --json` has whole ids"
        )
    if not matches:
        known = ", ".join([*map(_label, stores), *errors]) or "none"
        raise InvalidArgumentError(f"no store has the name or id {wanted!r}. This user's stores: {known}")
    return matches, {}


def _label(store: Store) -> str:
    info = store.info()
    return info.name or info.id[:_ID_SHOWN]


def _fault(store: Store) -> str | None:
    try:
        store.check()
    except StoreError as error:
        return str(error)
    return None


def _chosen_objects(store: Store, options: Namespace) -> set[Ref[Any]]:
    """Finds them all first, so that one mistyped name deletes nothing."""
    try:
        refs = {store.find(name) for name in options.names}
    except ObjectNotFoundError:
        missing = [name for name in options.names if name not in store.wait(options.names, count=0)]
        raise _nothing_deleted(store, "name", missing) from None
    if options.ids or options.stranded:
        by_id = {f"{info.id:x}": info for info in store.objects()}
        if missing := [object_id for object_id in options.ids if object_id not in by_id]:
            raise _nothing_deleted(store, "id", missing)
        chosen = [_deletable(by_id[object_id]) for object_id in options.ids]
        chosen += filter(_is_stranded, by_id.values()) if options.stranded else []
        refs |= {Ref.from_token(info.token) for info in chosen}
    return refs


def _deletable(info: ObjectInfo) -> ObjectInfo:
    if info.state in ("draft", "ended"):
        why = "is still being written" if info.state == "draft" else "is deleted already, but still in use"
        holders = ", ".join(map(_process, info.holders)) or "its holder"
        raise InvalidArgumentError(
            f"object {info.id:x} {why}, so nothing was deleted. It is freed when {holders} lets go or ends"
        )
    return info


def _nothing_deleted(store: Store, kind: str, missing: list[str]) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"store {_label(store)} has no object with the {kind} {', '.join(map(repr, missing))}, "
        "so nothing was deleted. `pyobjstore ls --all` lists the objects"
    )


def _delete(store: Store, ref: Ref[Any]) -> bool:
    try:
        store.delete(ref)
    except ObjectNotFoundError:  # another process was first
        return False
    return True


def _is_stranded(info: ObjectInfo) -> bool:
    return bool(info.tickets) and not (info.name or info.holders or info.parents)


def _listing(store: Store, limit: int | None) -> dict[str, Any]:
    objects = sorted(store.objects(), key=lambda info: info.nbytes, reverse=True)
    described = [{**info._asdict(), "id": f"{info.id:x}", "type": _type_of(info)} for info in objects[:limit]]
    stats = store.stats()._asdict()
    return {**store.info()._asdict(), "stats": stats, "object_count": len(objects), "objects": described}


def _type_of(info: ObjectInfo) -> str | None:
    """From the header alone: a listing runs none of an object's code, and brings nothing back from disk."""
    if info.state != "memory":
        return None
    try:
        return pyobjstore.describe(Ref.from_token(info.token)._stored())
    except pyobjstore.Error:
        return None


def _listing_lines(listing: dict[str, Any]) -> list[str]:
    stats, objects = listing["stats"], listing["objects"]
    label = listing["name"] or f"{listing['id'][:_ID_SHOWN]} (a running job's)"
    on_disk = f", {format_size(stats['spilled_bytes'])} on disk" if stats["spilled_bytes"] else ""
    lines = [
        f"Store {label}: {counted(stats['objects'], 'object')}, {format_size(stats['used_bytes'])} of "
        f"{format_size(stats['capacity'])} in memory{on_disk}"
    ]
    if objects:
        rows = (
            (
                item["id"],
                item["name"] or "-",
                item["type"] or "-",
                format_size(item["nbytes"]),
                item["state"],
                _held_by(item),
            )
            for item in objects
        )
        lines += table(["ID", "NAME", "TYPE", "SIZE", "STATE", "HELD BY"], rows, numeric=["SIZE"])
    lines += left_out(listing["object_count"], len(objects), "object")
    if stats["stranded_objects"]:
        lines.append(
            f"Pickles that nobody has loaded keep {counted(stats['stranded_objects'], 'object')} "
            f"({format_size(stats['stranded_bytes'])}). If they never will be, `rm --stranded` frees them."
        )
    return lines


def _held_by(item: dict[str, Any]) -> str:
    pids = item["holders"]
    holders = ["its name"] * bool(item["name"]) + [_process(pid) for pid in pids[:_HOLDERS_SHOWN]]
    if len(pids) > _HOLDERS_SHOWN:
        holders.append(f"{len(pids) - _HOLDERS_SHOWN} more")
    holders += [counted(item["parents"], "stored object")] * bool(item["parents"])
    holders += [counted(item["tickets"], "unloaded pickle")] * bool(item["tickets"])
    return ", ".join(holders) or "-"


@functools.cache
def _process(pid: int) -> str:
    try:
        with open(f"/proc/{pid}/comm", errors="replace") as file:
            return f"{file.read().strip()}[{pid}]"
    except OSError:
        return f"[{pid}]"
