"""Decoding one 3072 x 12288 weight: our kernels and our portable route, beside the peer."""

import argparse
from functools import partial

import torch

from comfy_nibble.benchmarks.targets import at_least
from comfy_nibble.kernels import routes
from comfy_nibble.kernels.encode import ENCODABLE
from comfy_nibble.kernels.formats import FORMATS, PLAIN
from comfy_nibble.measure import layers, meters, peer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", help="default: each block type that the peer has")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    options = parser.parse_args()
    device = meters.default_device()
    meters.warm_heap()
    print(meters.describe(device))
    known = [name for name in peer.ported_decoders() if name in ENCODABLE and FORMATS[name] not in PLAIN.values()]
    for dtype in (getattr(torch, name) for name in options.dtypes):
        for name in options.types or known:
            weight = layers.random_weight(FORMATS[name], 3072, 12288, device)
            source = routes.decode(weight, dtype)
            decoders = {"peer": peer.decode, "ours": routes.decode, "portable": peer.portable_decode}
            runs = {label: partial(decode, weight, dtype) for label, decode in decoders.items()}
            t = meters.seconds({**runs, "copy": source.clone, "fill": source.zero_}, device, 4)
            bandwidth = (source.nbytes + weight.blocks.nbytes) / t["ours"] / (2 * source.nbytes / t["copy"])
            print(
                f"{name:7}{dtype!s:15} against the peer {at_least(t['peer'] / t['ours'], 15 if name == 'Q4_K' else 4)},"
                f" portable {at_least(t['peer'] / t['portable'], 1)}; against writing zeros {t['fill'] / t['ours']:.2f}x;"
                f" of copy bandwidth {at_least(bandwidth, 0.8 if device.type == 'cuda' else None)}",
                flush=True,
            )


if __name__ == "__main__":
    main()
