"""Command lines, response files and settings."""

import contextlib
import shlex
import subprocess
import sysconfig
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import seeded

from instrument import InstrumentError
from instrument.cc import nvcc_emulation, settings
from instrument.cc.arguments import parse
from instrument.platforms.cuda.sdk import find_cuda
from instrument.toolchain.options import Option, read_options

COMPILER = Path(sysconfig.get_path("scripts"), "instrument-cc")
SAME = [
    ("-Ia", "-I a", "-I=a", "--include-path a", "--include-path=a"),
    ("-Ia -Ib", "-I a,b"),
    ("-DA -DB=2", "-DA,B=2", "--define-macro=A,B=2"),
    ("-D'A=f(1,b)'", "-D'A=f(1\\,b)'"),
    ("-isystem a", "-isystem=a", "-isystema"),
    ("-O2", "--optimize 2", "-Xcompiler -O2", "--compiler-options=-O2"),
    ("-G -O3", "-O3 -g --device-debug"),
    ("-Wall -g", "-Xcompiler=-Wall,-g", "-Xcompiler '-Wall -g'", "-Wall -Werror -g"),
    ("-Xptxas -v", "--ptxas-options=-v", "-res-usage"),
    ("-Xlinker -z -Xlinker now", "-Xlinker=-z,now"),
    ("-rdc=true", "-dc", "--relocatable-device-code true"),
    ("", "-Werror all-warnings", "-t4", "-lineinfo", "-dlto", "-Xcudafe --diag_suppress=177"),
]


@pytest.mark.parametrize("spellings", SAME, ids=lambda spellings: spellings[0])
def test_spellings_that_mean_the_same(spellings):
    first, *others = (parse([*shlex.split(each), "a.cu"]) for each in spellings)
    assert [(each.sources, each.flags) for each in others] == [([Path("a.cu")], first.flags)] * len(
        others
    )


@pytest.mark.parametrize(
    ("words", "host", "device"),
    [
        ("", 0, 3),
        ("-O1", 1, 3),
        ("-O0", 0, 3),
        ("-O0 -g", 0, 0),
        ("-G -O2", 2, 0),
        ("--cuda-gpu-arch=sm_80 -O1", 1, 1),
    ],
)
def test_levels(words, host, device):
    flags = parse(words.split()).flags
    assert (flags.host_level, flags.device_level) == (host, device)


def test_fast_maths_stays_on_its_own_side():
    for_host, for_device = (parse([w]).flags for w in ("-Xcompiler=-ffast-math", "-use_fast_math"))
    assert (for_host.fast_math, for_host.host) == (False, ("-ffast-math",))
    assert (for_device.fast_math, for_device.host) == (True, ())
    assert "-ffast-math" not in for_host.compiler + for_device.compiler


@pytest.mark.parametrize(
    ("words", "on_gpu", "on_cpu"),
    [
        ("-arch native", "", ""),
        ("-arch=compute_80 -code=sm_86", "sm_80", "sm_80"),
        ("--generate-code=arch=compute_120,code=[sm_120] -arch sm_90a", "sm_90a sm_120", "sm_90a"),
        ("-gencode code=lto_110,arch=compute_110", "sm_110", "sm_110"),
        ("-arch=all-major", "sm_75 sm_80 sm_90 sm_100 sm_110 sm_120", "sm_90"),
    ],
)
def test_architectures(monkeypatch, words, on_gpu, on_cpu):
    monkeypatch.delenv("INSTRUMENT_ARCH", raising=False)
    given = parse(words.split()).archs
    assert [" ".join(settings.archs(given, each)) for each in ("gpu", "cpu")] == [on_gpu, on_cpu]
    monkeypatch.setenv("INSTRUMENT_ARCH", "sm_86")
    assert settings.archs(given, "gpu") == ["sm_86"]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("", "no input file is given"),
        ("-c absent.cu", "there is no file absent.cu"),
        ("-c a.cu -o", "the flag -o needs a value"),
        ("-c a.cu a.cu -o a.o", "-o and -MF need a single source"),
        ("-c a.cu -o a.cu", "the output a.cu is also an input"),
        ("--optix-ir a.cu", "the flag -optix-ir is not supported"),
        ("-m32 a.cu", "the flag -m32 is not supported"),
        ("-x hip a.cu", "the flag -x hip is not supported"),
        ("--default-stream mine a.cu", "choose from legacy, null, per-thread"),
        ("-arch=sm_52 a.cu", "unknown architecture 'sm_52'"),
        ("-gencode sm_90 a.cu", "names no architecture"),
        ("-ccbin absent a.cu", "-ccbin is absent, which is not a compiler"),
        ("-ptx -arch=sm_80,sm_90 a.cu", "-ptx takes one architecture"),
        ("@absent", "cannot read absent"),
        ("@loop", "nested more than 16 deep"),
        ("-optf quote", "the response file quote ends inside quotes"),
        ("@wide", "the response file wide is not UTF-8 text"),
    ],
)
def test_refusals(tmp_path, monkeypatch, words, said):
    monkeypatch.chdir(tmp_path)
    files = {"a.cu": b"", "loop": b"@loop", "quote": b'-I"a', "wide": "-c".encode("utf-16")}
    for name, content in files.items():
        Path(name).write_bytes(content)
    done = subprocess.run([COMPILER, *words.split()], capture_output=True, text=True)
    assert done.returncode == 2 and said in done.stderr and "Traceback" not in done.stderr


def test_an_installed_toolkit_supplies_what_the_wheels_lack(tmp_path, monkeypatch):
    files = {"include/cuda_runtime_api.h": "#define CUDART_VERSION 13020", "include/cublas.h": ""}
    files |= dict.fromkeys(
        ("bin/nvcc", "nvvm/x", "lib64/libcublas.so.13", "lib64/libcudart.so"), ""
    )
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "bin" / "nvcc").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("INSTRUMENT_CACHE", str(tmp_path / "cache"))
    cuda = find_cuda()
    assert cuda.include_directories[-1] == tmp_path / "include"
    top = nvcc_emulation.toolkit(cuda, "gpu")
    assert (top / "lib64" / "libcublas.so").samefile(tmp_path / "lib64" / "libcublas.so.13")
    assert (top / "include" / "cublas.h").exists()
    assert (top / "include" / "cuda.h").samefile(cuda.root / "include" / "cuda.h")
    assert (tmp_path / "lib64" / "libcudart.so").read_text() == ""


@seeded(100)
@given(st.lists(st.text("ab é\"'\\$#\t,", min_size=1)), st.sampled_from([" ", "\n", " \\\r\n"]))
def test_a_response_file_gives_back_its_words(tmp_path, words, between):
    (tmp_path / "in").write_bytes(between.join(map(shlex.quote, words)).encode("utf-8-sig"))
    assert read_options([f"@{tmp_path / 'in'}"]) == [Option("", word) for word in words]


PIECES = [word for spellings in SAME for word in " ".join(spellings).split()]


@seeded(300)
@given(st.lists(st.sampled_from([*PIECES, "", "-", "@", "=", "-o", "-x", "-gencode", "-optf"])))
def test_any_command_is_read_or_refused(words):
    with contextlib.suppress(InstrumentError):
        command = parse(words)
        assert command.phase in ("-link", "-c")
        assert len(command.archs) <= words.count("-gencode")
        assert not any(str(source).startswith("-") for source in command.sources)


SPECS = ["memcheck", "count:kernel=a*,file=b.cu", "dir/my.py", "my.py:x=1"]


@seeded(50)
@given(st.lists(st.sampled_from(SPECS)), st.sampled_from([",", " ", ";", ", "]))
def test_tools_are_told_from_their_options(specs, between):
    assert settings.tool_specs(between.join(specs)) == specs
