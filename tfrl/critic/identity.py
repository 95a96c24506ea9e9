"""A critic's lasting identity, which tells it apart from any other that answers at its address."""

import hashlib
import uuid
from pathlib import Path
from typing import Any

from tfrl.critic.local import critic_folder, saved_checkpoints
from tfrl.files.documents import Format

_FORMAT = Format("tfrl critic identity", 1, {"critic_id": str, "folder": str, "inode": int})
_ID_LENGTH = 16  # Hexadecimal digits.


def own_critic_id(run: Path) -> str:
    """Return the id of the critic in the run's folder, or "" if it has none. Nothing is written.

    A folder keeps its id when it is renamed, or restored to the same path. A copy elsewhere is
    another critic. Such a copy, like a critic that was saved before there were ids, gets an id
    that every process derives alike until a server stores it.
    """
    stored, place = _stored(run), _place(run)
    if stored and any(stored[key] == value for key, value in place.items()):
        return str(stored["critic_id"])
    checkpoints = saved_checkpoints(run)
    if not stored and not checkpoints:
        return ""
    digest = hashlib.sha256(ascii((stored, place)).encode())
    for index in checkpoints:
        digest.update(index.read_bytes())
    return digest.hexdigest()[:_ID_LENGTH]


def establish_id(run: Path) -> str:
    """Store and return the id of the run's critic. Only the server that owns the folder may."""
    critic_id = own_critic_id(run) or uuid.uuid4().hex[-_ID_LENGTH:]
    if (content := {"critic_id": critic_id, **_place(run)}) != _stored(run):
        _FORMAT.write(_file(run), content)
    return critic_id


def _file(run: Path) -> Path:
    return critic_folder(run) / "identity.json"


def _stored(run: Path) -> dict[str, Any]:
    return _FORMAT.read(_file(run)) if _file(run).is_file() else {}


def _place(run: Path) -> dict[str, Any]:
    folder = critic_folder(run)
    return {"folder": str(folder.resolve()), "inode": folder.is_dir() and folder.stat().st_ino}
