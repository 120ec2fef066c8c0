"""A Delta table: the rows of its latest version."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import pyarrow as pa
from fsspec.asyn import sync

from mtl_stream.columns.blocks import Block, Roles, rows_across
from mtl_stream.columns.conversion import from_batches
from mtl_stream.extras import import_extra
from mtl_stream.io.location import Location
from mtl_stream.sources.base import Opening, Parts, StoredSource


def _s3_options(fs: Any) -> dict[str, Any]:
    """Return deltalake's names for the server and the identity that s3fs uses."""
    client, given = fs.s3.meta, fs.client_kwargs
    key, secret = fs.key or given.get("aws_access_key_id"), fs.secret
    secret = secret or given.get("aws_secret_access_key")
    token = fs.token or given.get("aws_session_token")
    if not (key or fs.anon) and (found := sync(fs.loop, fs.session.get_credentials)):
        key, secret, token = sync(fs.loop, found.get_frozen_credentials)[:3]
    own_server = not client.endpoint_url.endswith(".amazonaws.com")
    return {
        "aws_access_key_id": key,
        "aws_secret_access_key": secret,
        "aws_session_token": token,
        "aws_skip_signature": None if key else "true",
        "aws_region": "us-east-1" if client.region_name == "aws-global" else client.region_name,
        "aws_endpoint_url": client.endpoint_url if own_server else None,
        "aws_allow_http": "true" if client.endpoint_url.startswith("http:") else None,
    }


def _open(location: Location) -> Any:
    deltalake = import_extra("deltalake", extra="delta", purpose="Reading a Delta table")
    if location.is_local:
        return deltalake.DeltaTable(location.path)
    fs = location.fs
    options = _s3_options(fs) if "s3" in fs.protocol else fs.storage_options
    options = {name: value for name, value in options.items() if isinstance(value, str)}
    return deltalake.DeltaTable(fs.unstrip_protocol(location.path), storage_options=options)


def _blocks(location: Location, roles: Roles) -> Iterator[Block]:
    config = {
        # With several partitions, the rows would come in another order in each pass.
        "datafusion.execution.target_partitions": 1,
        "datafusion.execution.batch_size": rows_across(len(roles)),
    }
    with location.guard():
        scan = _open(location).scan(list(roles), session_config=config)
        yield from from_batches(pa.RecordBatchReader.from_stream(scan), roles)


class DeltaSource(StoredSource):
    """Streamed by one task. Its location is the whole folder, to which each version adds a file."""

    def __init__(self, location: Location, opening: Opening) -> None:
        super().__init__(location, opening)
        with location.guard():
            self.names = [field.name for field in _open(location).schema().fields]

    def parts(self, roles: Roles, n_parts: int) -> Parts:
        return [partial(_blocks, self.location, roles)]
