"""Uses the installed wheel, in an environment that holds nothing else, not even pytest."""

import importlib.metadata
import json
import os
import signal
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

import tidegate

PACKAGE = Path(tidegate.__file__).resolve().parent
COMMAND = Path(sys.executable).with_name("tidegate")


def run(*words):
    return subprocess.run(words, capture_output=True, text=True, timeout=60)


class WheelTest(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)

    def test_the_metadata_the_library_and_the_command_have_one_version(self):
        version = importlib.metadata.version("tidegate")
        self.assertEqual(tidegate.__version__, version)
        for command in [COMMAND], [sys.executable, "-m", "tidegate"]:
            self.assertEqual(run(*command, "--version").stdout, f"tidegate {version}\n")

    def test_one_wheel_serves_every_python_and_needs_no_other(self):
        distribution = importlib.metadata.distribution("tidegate")
        self.assertIn("Tag: py3-none-manylinux_2_35_x86_64\n", distribution.read_text("WHEEL"))
        self.assertEqual([need for need in distribution.requires if "extra ==" not in need], [])

    def test_it_has_types_and_licences_and_no_onednn(self):
        for name in "py.typed", "torch/__init__.py", "licenses/libabseil/LICENSE":
            self.assertTrue((PACKAGE / name).is_file(), name)
        self.assertEqual(list(PACKAGE.rglob("*dnn*")), [])

    def test_it_has_the_sources_of_the_extension(self):
        embed = Path(__file__).parents[2] / "embed"
        found = [file for pattern in ("*.h", "*.cc") for file in (embed / "torch").rglob(pattern)]
        self.assertTrue(found)
        for file in embed / "tidegate.h", *found:
            shipped = PACKAGE / "src" / file.relative_to(embed)
            self.assertEqual(shipped.read_bytes(), file.read_bytes(), file)

    def test_the_library_loads_its_own_abseil(self):
        lines = Path("/proc/self/maps").read_text().splitlines()
        folders = {Path(line.split(maxsplit=5)[5]).parent for line in lines if "absl" in line}
        self.assertEqual(folders, {PACKAGE / "lib/tidegate"})

    def test_the_command_streams_and_has_the_programs_exit_statuses(self):
        size = 1 << 20
        header = json.dumps({"w": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}})
        model = self.folder / "a model.safetensors"
        model.write_bytes(len(header).to_bytes(8, "little") + header.encode() + bytes(size))
        streamed = run(COMMAND, "stream", model, "--device=host", "--json")
        self.assertEqual(streamed.returncode, 0, streamed.stderr)
        self.assertEqual(json.loads(streamed.stdout)["device"], "host")
        self.assertEqual(run(COMMAND, "plan", self.folder / "absent").returncode, 2)
        self.assertEqual(run(COMMAND, "plan", model, "--budget=4KiB").returncode, 3)

    def test_training_says_where_to_find_it(self):
        for name in "train", "throughput":
            refused = run(COMMAND, name, "run.toml")
            self.assertEqual(refused.returncode, 1)
            self.assertIn(f"{name} comes with the tarball", refused.stderr)

    def test_a_signal_reaches_the_program(self):
        trace = self.folder / "trace.csv"
        os.mkfifo(trace)
        words = [COMMAND, "replay", trace]
        # Opening the pipe waits for the program, which then waits for a first line.
        with subprocess.Popen(words, stderr=subprocess.PIPE) as child, trace.open("w"):
            child.send_signal(signal.SIGTERM)
            self.assertIn(b"interrupted", child.communicate(timeout=60)[1])
        self.assertEqual(child.returncode, 1)


if __name__ == "__main__":
    # Nothing else ends a wait on the pipe.
    signal.alarm(300)
    unittest.main()
