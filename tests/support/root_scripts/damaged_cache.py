"""Load small libraries through the C++ cache after their files were damaged. A script, since it needs PyROOT."""

import errno
import json
from pathlib import Path
from unittest import mock

import ROOT

from flowmorph.checksums import has_valid_checksum
from flowmorph.correction.cpp import interpreter

CORRUPTIONS = {
    "intact": lambda content: content,
    "truncated": lambda content: content[: len(content) // 2],
    "zeroed": lambda content: bytes(len(content)),
    "partly_zeroed": lambda content: content[:1000] + bytes(len(content) - 2000) + content[-1000:],
    "read_only": lambda content: content[: len(content) // 2],
}


def fill_cache(source):
    """Return the path of the cached library, as another process would leave it: it is not loaded here."""
    with mock.patch.object(type(ROOT.gSystem), "Load", return_value=0) as load:
        interpreter._load_shared_library(source)
    return Path(load.call_args.args[0])


results = {}
for index, (name, corrupt) in enumerate(CORRUPTIONS.items()):
    source = f"int get_{name}() {{ return {index}; }}"
    path = fill_cache(source)
    path.write_bytes(corrupt(path.read_bytes()))
    inode = path.stat().st_ino
    if name == "read_only":  # permission bits would not stop the superuser
        with mock.patch.object(Path, "touch", side_effect=OSError(errno.EROFS, "Read-only file system")):
            interpreter._load_shared_library(source)
    else:
        interpreter._load_shared_library(source)
    ROOT.gInterpreter.Declare(f"int get_{name}();")
    results[name] = {
        "value": getattr(ROOT, f"get_{name}")(),
        "is_valid": has_valid_checksum(path),
        "was_replaced": path.stat().st_ino != inode,
    }
print(json.dumps(results))
