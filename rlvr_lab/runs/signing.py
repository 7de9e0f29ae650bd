"""Ed25519 signatures over a run's seal, with keys in OpenSSH or PEM form."""

import base64
import hashlib
import json
import os
from pathlib import Path
from typing import Any

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization as forms
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from rlvr_lab.errors import InputError
from rlvr_lab.runs.digests import digest

SIGNATURE = "signature.json"
PASSPHRASE = "RLVR_KEY_PASSPHRASE"
_MAKE_ONE = "Make one with `ssh-keygen -t ed25519`, or rlvr_lab.make_key."


def make_key(file: str | Path) -> Path:
    """Make an Ed25519 key for signing runs, and return the path of its public key, `file.pub`.

    Args:
        file: Where the private key goes. It is readable by you alone.
    """
    private = Path(file).expanduser()
    public = private.with_name(f"{private.name}.pub")
    if taken := next((each for each in (private, public) if each.exists()), None):
        raise InputError(f"{taken} exists, and a key is never overwritten. Choose another name.")
    key = Ed25519PrivateKey.generate()
    private.parent.mkdir(parents=True, exist_ok=True)
    with os.fdopen(os.open(private, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as out:
        out.write(key.private_bytes(forms.Encoding.PEM, forms.PrivateFormat.OpenSSH, forms.NoEncryption()))
    public.write_text(_as_line(key.public_key()) + "\n")
    return public


def read_private_key(file: str | Path) -> Ed25519PrivateKey:
    data = _read(file)
    if b"PRIVATE KEY" not in data:
        raise InputError(f"{file} is not a private key. Signing takes the private one, not its .pub.")
    load: Any = forms.load_ssh_private_key if b"OPENSSH" in data else forms.load_pem_private_key
    try:
        try:
            key = load(data, None)
        except TypeError:  # How the library says that the key is encrypted.
            key = load(data, os.environ.get(PASSPHRASE, "").encode() or None)
    except (TypeError, ValueError, UnsupportedAlgorithm):
        raise InputError(
            f"Cannot open the key {file}. If it has a passphrase, put that in {PASSPHRASE}."
        ) from None
    if not isinstance(key, Ed25519PrivateKey):
        raise InputError(f"{file} is not an Ed25519 key. {_MAKE_ONE}")
    return key


def read_public_key(file: str | Path) -> Ed25519PublicKey:
    data = _read(file)
    if b"PRIVATE KEY" in data:
        raise InputError(
            f"{file} is a private key. Checking takes the public one, often the same name with .pub."
        )
    try:
        key = forms.load_pem_public_key(data) if b"-----BEGIN" in data else forms.load_ssh_public_key(data)
    except (ValueError, UnsupportedAlgorithm):
        raise InputError(
            f"{file} is not a public key in OpenSSH or PEM form. Ask the signer for theirs."
        ) from None
    if not isinstance(key, Ed25519PublicKey):
        raise InputError(f"{file} is not an Ed25519 key. Ask the signer for theirs.")
    return key


def _read(file: str | Path) -> bytes:
    try:
        return Path(file).expanduser().read_text("utf-8-sig", errors="replace").strip().encode() + b"\n"
    except OSError as error:
        # Not named, in case the key itself was given in place of its file.
        raise InputError(f"Cannot read the key file: {error.strerror}. Give its path.") from None


def _as_line(key: Ed25519PublicKey) -> str:
    return key.public_bytes(forms.Encoding.OpenSSH, forms.PublicFormat.OpenSSH).decode()


def fingerprint(key: Ed25519PublicKey) -> str:
    """As `ssh-keygen -l` prints it."""
    blob = base64.b64decode(_as_line(key).split()[1])
    return "SHA256:" + base64.b64encode(hashlib.sha256(blob).digest()).decode().rstrip("=")


def _message(seal: Any) -> bytes:
    """The prefix keeps this signature from meaning anything where else the key is used."""
    return f"rlvr-lab seal {digest(seal)}".encode()


def write_signature(path: Path, seal: Any, key: Ed25519PrivateKey) -> None:
    signed = {"public_key": _as_line(key.public_key()), "signature": key.sign(_message(seal)).hex()}
    (path / SIGNATURE).write_text(json.dumps(signed, indent=2) + "\n")


def signer(path: Path, seal: Any) -> str | None:
    """The fingerprint of the key that signed this very seal, or None if the folder's signature does not fit it."""
    try:
        signed = json.loads((path / SIGNATURE).read_bytes())
        key = forms.load_ssh_public_key(signed["public_key"].encode())
        if not isinstance(key, Ed25519PublicKey):
            return None
        key.verify(bytes.fromhex(signed["signature"]), _message(seal))
    except (InvalidSignature, UnsupportedAlgorithm, ValueError, KeyError, TypeError, AttributeError):
        return None
    return fingerprint(key)
