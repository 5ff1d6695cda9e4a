"""Counts the instructions in the matmuls' inner loops, for processors that are not at hand.

make test-arm
cmake -S . -B build/x86 -DCMAKE_BUILD_TYPE=Release && cmake --build build/x86
python experiments/performance/instructions.py build/x86 build/arm
"""

import argparse
import re
import subprocess
from pathlib import Path

from timing import table

from jitney.model.weights.layouts import LAYOUTS

# Each set's instruction for quantized weights, and how many multiply-adds it does.
PRODUCTS = {
    "avx2": ("vpmaddubsw", 32),
    "avx_vnni": ("vpdpbusd", 32),
    "neon_dot": ("sdot", 16),
    "neon_i8mm": ("smmla", 32),
}
TYPES = ("Q8_0", "Q4_K", "Q6_K")
Code = dict[int, str]  # instructions by address


def functions(objdump: str, build: Path) -> dict[str, Code]:
    command = [objdump, "--disassemble", "--demangle", "--no-show-raw-insn", build / "libjitney_kernels.so"]
    parts = re.split(r"(?m)^\w+ <(.*)>:$", subprocess.check_output(command, text=True))
    return {
        name: {int(address, 16): text for address, text in re.findall(r"(?m)^ +(\w+):\t(.*)", body)}
        for name, body in zip(parts[1::2], parts[2::2], strict=True)
    }


def cost(found: dict[str, Code], pattern: str, product: str, size: int) -> str:
    """Instructions for each multiply-add, in the best of the loops that hold no other."""
    costs = []
    for code in (code for name, code in found.items() if re.search(pattern, name)):
        jumps = {at: re.match(r"(?:j\w+|b\.\w+|cbn?z.*,) *\s(\w+) <", text) for at, text in code.items()}
        loops = [(int(jump[1], 16), at) for at, jump in jumps.items() if jump and int(jump[1], 16) < at]
        for start, end in loops:
            body = [text for at, text in code.items() if start <= at <= end]
            products = sum(product in text for text in body)
            if products and not any(start <= other < end for _, other in loops):
                costs.append((products, len(body) / products / size))
    return f"{max(costs)[1]:.3f}"


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("x86", type=Path)
parser.add_argument("arm", type=Path)
arguments = parser.parse_args()
x86, arm = functions("objdump", arguments.x86), functions("aarch64-linux-gnu-objdump", arguments.arm)
rows = []
for name, product in PRODUCTS.items():
    found, *floats = (x86, "avx2", "vfmadd", 8) if name.startswith("avx") else (arm, "portable", "fmla", 4)
    quantized = [cost(found, rf"::{name}::.*<{list(LAYOUTS).index(kind)}>", *product) for kind in TYPES]
    rows.append((f"`{name}`", *quantized, cost(found, f"::{floats[0]}::add_unpacked_run", *floats[1:])))
print(table(("Instruction set", *TYPES, "float32"), rows))
