"""Runs the PTX that NVRTC and Triton really emit: it becomes C++, which our launcher starts on the stand-in driver.

That covers inline assembly, fused multiply-adds and Triton's lowering, but not ptxas. A register is 64 raw bits, and
each instruction says how to read them. One that is not known here raises.
"""

import re
from typing import NamedTuple

import pytest

from comfy_nibble.kernels.gpu import driver, on_nvrtc, on_triton
from comfy_nibble.tests.support import gpu_stand_ins

ARCHITECTURE = 89
PRELUDE = """
typedef unsigned long long u64; typedef unsigned u32; typedef unsigned short u16; typedef unsigned char u8;
typedef long long s64; typedef int s32; typedef short s16; typedef signed char s8;
alignas(16) static char shared[49152];
static float read_f32(u64 x) { return __int_as_float(x); }
static float read_f16(u64 x) { return from_float16(x & 0xffff); }
static float read_bf16(u64 x) { return __int_as_float(x << 16); }
static u64 write_f32(float x) { return (u32)__float_as_int(x); }
static u64 write_f16(float x) { return (u16)float16(x); }
static u64 write_bf16(float x) { return (u16)bfloat16(x); }
static u64 permute(u32 a, u32 b, u32 picks) {
    u64 bytes = (u64)b << 32 | a, y = 0;
    for (int i = 0; i < 4; i++, picks >>= 4) {
        s8 byte = bytes >> 8 * (picks & 7);
        y |= (u64)(u8)(picks & 8 ? byte >> 7 : byte) << 8 * i;
    }
    return y;
}
static u32 warp_max(int x) {
    for (int lanes = 1; lanes < 32; lanes *= 2) x = max(x, exchange(x, lanes));
    return x;
}
static char* aligned(u64 address, int size) {
    if (address % size) __builtin_trap();
    return (char*)address;
}
"""
FLOATS = ("f32", "f16", "bf16")
INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "rem": "%", "xor": "^", "and": "&", "or": "|"}
COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
PLACES = {"%tid.x": "threadIdx.x", "%ctaid.x": "blockIdx.x"}


def c_type(kind):
    if kind == "pred":
        return "bool"
    return ("s" if kind[0] == "s" else "u") + re.sub(r"\D", "", kind.replace("16x2", "32"))


def width(kind):
    return int(c_type(kind)[1:])


def read(register, kind):
    return f"read_{kind}({register})" if kind in FLOATS else f"({c_type(kind)})({register})"


def write(value, kind):
    return f"write_{kind}({value})" if kind in FLOATS else f"({c_type(kind)})({value})"


class Instruction(NamedTuple):
    """An operand is a C expression, or a list of them for a vector."""

    name: str
    modifiers: list[str]
    kind: str
    target: str | list[str]
    sources: list

    def require(self, condition):
        if not condition:
            raise NotImplementedError(".".join([self.name, *self.modifiers, self.kind]))


def memory_access(op):
    registers, address = (op.target, op.sources[0]) if op.name == "ld" else (op.sources[0], op.target)
    registers = registers if isinstance(registers, list) else [registers]
    if "shared" in op.modifiers:
        address = f"(u64)shared + (u32)({address})"
    cells = f"(({c_type(op.kind)}*)aligned({address}, {len(registers) * width(op.kind) // 8}))"
    template = "{register} = {cells}[{i}];" if op.name == "ld" else "{cells}[{i}] = {register};"
    return " ".join(template.format(register=register, cells=cells, i=i) for i, register in enumerate(registers))


def move(op):
    (source,) = op.sources
    if isinstance(op.target, list):
        bits = width(op.kind) // len(op.target)
        return " ".join(f"{part} = (u{bits})({source} >> {i * bits});" for i, part in enumerate(op.target))
    if isinstance(source, list):
        bits = width(op.kind) // len(source)
        source = " | ".join(f"(u64)(u{bits}){part} << {i * bits}" for i, part in enumerate(source))
    return f"{op.target} = {source};"


def conversion(op):
    *rounding, result = op.modifiers
    op.require(rounding in ([], ["rn"]))
    values = [write(read(source, op.kind), result.removesuffix("x2")) for source in op.sources]
    return " << 16 | ".join(values)


def on_both_halves(op):
    half = op.kind.removesuffix("x2")

    def result(shift):
        return write(INFIX[op.name].join(read(f"{source} >> {shift}", half) for source in op.sources), half)

    return f"{result(16)} << 16 | {result(0)}"


def integer_product(op, values):
    product = f"(s64){values[0]} * (s64){values[1]}"
    if "hi" in op.modifiers:
        op.require(width(op.kind) < 64)
        product = f"({product} >> {width(op.kind)})"
    total = f"{product} + {op.sources[2]}" if op.name == "mad" else product
    return total if "wide" in op.modifiers else write(total, op.kind)


def number(op, values):
    """The result of an instruction whose operands and result are of one kind."""
    raw = op.sources
    wide = "s64" if op.kind[0] == "s" else "u64"
    match op.name:
        case "fma":
            op.require(op.kind == "f32")
            return f"fmaf({', '.join(values)})"
        case "max" | "min" if op.kind in FLOATS:
            return f"__builtin_f{op.name}f({values[0]}, {values[1]})"
        case "max" | "min":
            return f"{values[0]} {'>' if op.name == 'max' else '<'} {values[1]} ? {values[0]} : {values[1]}"
        case "shl":
            return f"(u32){raw[1]} >= {width(op.kind)} ? 0 : {raw[0]} << (u32){raw[1]}"
        case "shr":
            return f"({wide}){values[0]} >> ((u32){raw[1]} > 63 ? 63 : (u32){raw[1]})"
        case "bfe":
            return f"({wide})((u64)((s64){values[0]} >> {raw[1]}) << 64 - {raw[2]}) >> 64 - {raw[2]}"
        case "bfi":
            mask = f"((1ull << {raw[3]}) - 1 << {raw[2]})"
            return f"{raw[1]} & ~{mask} | {raw[0]} << {raw[2]} & {mask}"
        case "neg":
            return f"-{values[0]}"
        case "not":
            return f"{'!' if op.kind == 'pred' else '~'}{values[0]}"
        case "abs":
            op.require(op.kind in FLOATS)
            return f"fabsf({values[0]})"
    op.require(op.name in INFIX)
    return f"{values[0]} {INFIX[op.name]} {values[1]}"


def result_bits(op):
    raw = op.sources
    values = [read(source, op.kind) for source in raw]
    match op.name:
        case "cvt":
            return conversion(op)
        case "selp":
            return f"{raw[2]} ? {raw[0]} : {raw[1]}"
        case _ if op.kind.endswith("x2"):
            return on_both_halves(op)
        case "mul" | "mad" if op.kind not in FLOATS:
            return integer_product(op, values)
        case "setp":
            op.require(len(op.modifiers) == 1)
            return f"{values[0]} {COMPARISONS[op.modifiers[0]]} {values[1]}"
        case "prmt":
            op.require(not op.modifiers)
            return f"permute({', '.join(raw)})"
        case "shfl":
            op.require("bfly" in op.modifiers)
            return f"(u32)exchange({raw[0]}, {raw[1]})"
        case "redux":
            op.require("max" in op.modifiers and op.kind == "s32")
            return f"warp_max({raw[0]})"
    return write(number(op, values), op.kind)


class Translation:
    def __init__(self, ptx):
        ptx = re.split(r"\.section|\.file", ptx)[0]
        ptx = re.sub(r"//.*|^\s*\.(loc|pragma)\s.*", "", ptx, flags=re.M)
        self.shared_arrays = re.findall(r"\.shared .*?(\w+)\[", ptx)
        assert len(self.shared_arrays) <= 1, "all would start at one address"
        self.registers = set()
        body = ptx[ptx.index("{", ptx.index(".entry")) + 1 : ptx.rindex("}")]
        # Braces hold either a vector, which becomes <...>, or a scope, which can go.
        body = re.sub(r"[{}]", "", re.sub(r"\{([^{};]*)\}", r"<\1>", body))
        self.lines = [self.labelled(statement) for statement in body.split(";")]

    def text(self):
        body = "\n".join([f"u64 {', '.join(sorted(self.registers))};", *self.lines])
        functions = f'extern "C" void kernel() {{}}\nextern "C" void unpack(void** slots) {{\n{body}\n}}'
        return gpu_stand_ins.CUDA_FOR_HOST + PRELUDE + functions

    def operand(self, text):
        text = text.strip()
        if text[0] == "<":
            return [self.operand(part) for part in text[1:-1].split(",")]
        if text[0] == "[":
            return " + ".join(map(self.operand, text[1:-1].split("+")))
        if text in PLACES:
            return PLACES[text]
        if text in self.shared_arrays:
            return "0"
        if parameter := re.fullmatch(r"kernel_param_(\d+)", text):
            return f"(u64)slots[{parameter[1]}]"
        if float_bits := re.fullmatch(r"0[fF](\w{8})", text):
            return f"0x{float_bits[1]}ull"
        if re.match(r"-?\d", text):
            return f"(u64){text.rstrip('U')}ll"
        register = "r_" + re.sub(r"\W", "_", text)
        self.registers.add(register)
        return register

    def labelled(self, text):
        if label := re.match(r"\s*\$(\w+):", text):
            return f"{label[1]}:; {self.labelled(text[label.end() :])}"
        text = text.strip()
        if not text or text[0] == ".":
            return ""
        if guard := re.match(r"@(!?)(%\w+)\s+", text):
            return f"if ({guard[1]}{self.operand(guard[2])}) {{ {self.statement(text[guard.end() :])} }}"
        return self.statement(text)

    def statement(self, text):
        opcode, rest = re.match(r"(\S+)\s*(.*)", text, re.S).groups()
        name, *modifiers = opcode.replace("::cta", "").split(".")
        if name == "bra":
            return f"goto {rest.removeprefix('$')};"
        if name == "ret":
            return "return;"
        if name == "bar":
            return "__syncthreads();"
        rest = re.sub(r"\|%?\w+", "", rest)  # a shuffle's second result, which nothing reads
        target, *sources = map(self.operand, re.findall(r"<[^>]*>|\[[^\]]*\]|[^,\s][^,]*", rest))
        op = Instruction(name, modifiers[:-1], modifiers[-1], target, sources)
        if name in ("ld", "st"):
            return memory_access(op)
        if name in ("mov", "cvta"):
            return move(op)
        return f"{target} = {result_bits(op)};"


def launcher(ptx, code):
    image = gpu_stand_ins.shared_library(Translation(ptx).text(), gpu_stand_ins.stand_in_driver(), "-ffp-contract=off")
    return driver.load(image.encode(), 0, code.threads, len(code.pointers) + len(code.sizes))


def of_nvrtc(monkeypatch):
    """A compiler that a `Gpu` accepts, as those of `gpu_stand_ins` are."""
    gpu_stand_ins.install_driver(monkeypatch)
    gpu_stand_ins.require_nvrtc()

    def build(code, device):
        return launcher(on_nvrtc.ptx_for(code, ARCHITECTURE).rstrip(b"\0").decode(), code)

    return on_nvrtc.CudaCode, build


def of_triton(monkeypatch):
    gpu_stand_ins.install_driver(monkeypatch)
    target = pytest.importorskip("triton.backends.compiler").GPUTarget("cuda", ARCHITECTURE, 32)

    def build(code, device):
        return launcher(on_triton.compile_for(code, target).asm["ptx"], code)

    return on_triton.TritonCode, build


COMPILERS = {"PTX of NVRTC": of_nvrtc, "PTX of Triton": of_triton}
