"""The shapes of a transformer's weights, and how a trainer and a generator would shard them."""

HIDDEN, KEYS_AND_VALUES, FEED_FORWARD, VOCABULARY = 896, 128, 4864, 151_936  # Qwen2.5-0.5B's
LAYERS = 27  # three more than it has, to make 1 GiB of bfloat16


def parameters(layers=LAYERS, vocabulary=VOCABULARY):
    """Each one's key, shape, and the axis that tensor parallelism cuts. FSDP2 cuts the first."""
    yield "embed", (vocabulary, HIDDEN), 1
    for layer in range(layers):
        for name, rows in [("q", HIDDEN), ("k", KEYS_AND_VALUES), ("v", KEYS_AND_VALUES)]:
            yield f"{layer}.{name}.weight", (rows, HIDDEN), 0
            yield f"{layer}.{name}.bias", (rows,), 0
        yield f"{layer}.o", (HIDDEN, HIDDEN), 1
        yield f"{layer}.gate", (FEED_FORWARD, HIDDEN), 0
        yield f"{layer}.up", (FEED_FORWARD, HIDDEN), 0
        yield f"{layer}.down", (HIDDEN, FEED_FORWARD), 1
        yield f"{layer}.norm1", (HIDDEN,), None
        yield f"{layer}.norm2", (HIDDEN,), None
    yield "norm", (HIDDEN,), None


def shards(rank, *, is_trainer, shrink=1, **sizes):
    """For one of two ranks: each key, the whole's shape, the axis, and its own offset and shape."""
    for key, whole, axis in parameters(**sizes):
        whole = tuple(max(length // shrink, 2) for length in whole)
        axis, offset, shape = 0 if is_trainer else axis, [0] * len(whole), list(whole)
        if axis is not None:
            shape[axis] //= 2
            offset[axis] = rank * shape[axis]
        yield key, whole, axis, offset, shape


def regions(rank, make, **options):
    """`make` gives an array of some shape."""
    from meshcore.weights import Region

    return {
        key: Region(make(shape), offset, whole)
        for key, whole, _, offset, shape in shards(rank, **options)
    }
