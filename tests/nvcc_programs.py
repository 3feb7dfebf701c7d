"""Programs that nvcc builds, and that run as the harness's own do."""

from contextlib import contextmanager
from dataclasses import dataclass

from support import ROOT, nvcc

from instrument.interposer.helper import interposing
from instrument.platforms.cuda.sdk import find_cuda
from instrument.plugin.loading import load_all
from instrument.run import running
from instrument.testing import Run


@dataclass
class Interposed:
    path: object
    plugins: list
    interposer: object

    def run(self, *arguments, environment=None, timeout=600):
        outcome = running.run(
            self.path,
            [str(each) for each in arguments],
            plugins=self.plugins,
            environment={**(environment or {}), **self.interposer.environment},
            timeout=timeout,
            capture=True,
            gaps=self.interposer.gaps,
        )
        return Run(outcome.finished.stdout, outcome.finished.stderr, outcome.report)


@contextmanager
def built_by_nvcc(source, device, folder, *flags, tool="memcheck:show_variants=true"):
    runtime = find_cuda().library_directory / "libcudart.so.13"
    shared = ["-cudart", "none", "-Xlinker", runtime] if device == "cpu" else []
    nvcc("-w", f"-I{ROOT}/runtime/include", *flags, *shared, source, "-o", folder / source.stem)
    plugins = load_all([tool])
    with interposing(plugins, device) as interposer:
        yield Interposed(folder / source.stem, plugins, interposer)
