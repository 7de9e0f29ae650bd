"""How large a Parquet file is when unpacked, found without unpacking it. A few bytes can stand for gigabytes."""

import io
from collections.abc import Iterator
from typing import Any

from rlvr_lab.tasks import rows
from rlvr_lab.tasks.rows import VALUE_BYTES, check_size


def check_unpacked_size(name: str, data: bytes) -> None:
    import pyarrow.parquet

    metadata = pyarrow.parquet.read_metadata(io.BytesIO(data))
    check_size(name, rows=metadata.num_rows)
    chunks = [
        (group, column, metadata.row_group(group).column(column))
        for group in range(metadata.num_row_groups)
        for column in range(metadata.num_columns)
    ]
    check_size(name, size=sum(chunk.total_uncompressed_size for _, _, chunk in chunks))
    size = sum(
        chunk.num_values * max(VALUE_BYTES, metadata.schema.column(column).length)
        for _, column, chunk in chunks
    )
    check_size(name, size=size)
    for group, column, chunk in chunks:
        if chunk.physical_type != "BYTE_ARRAY":
            continue
        # A dictionary holds a repeated string once. Delta encodings cannot be read so, and go in small batches.
        is_delta = any(encoding.startswith("DELTA") for encoding in chunk.encodings)
        reader = pyarrow.parquet.ParquetFile(
            io.BytesIO(data), metadata=metadata, read_dictionary=None if is_delta else [column]
        ).reader
        batch_size = (
            rows.MAX_BYTES // 8 // max(1, chunk.total_uncompressed_size) if is_delta else rows.MAX_ROWS
        )
        for batch in reader.iter_batches(max(1, batch_size), row_groups=[group], column_indices=[column]):
            size += sum(_text_sizes(batch.column(0)))
            check_size(name, size=size)


def _text_sizes(array: Any) -> Iterator[int]:
    import pyarrow
    import pyarrow.compute

    if isinstance(array, pyarrow.ExtensionArray):
        yield from _text_sizes(array.storage)
    elif isinstance(array, pyarrow.DictionaryArray):
        yield pyarrow.compute.binary_length(array.dictionary).take(array.indices).sum().as_py() or 0
    elif isinstance(array, pyarrow.StructArray):
        for field in array.flatten():
            yield from _text_sizes(field)
    elif pyarrow.types.is_nested(array.type):
        yield from _text_sizes(array.values)
    else:
        yield array.nbytes
