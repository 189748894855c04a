import configparser
import os
import subprocess
import sys
import zipfile

from tests.helpers import REPOSITORY


def test_the_wheel_runs_an_example_outside_the_checkout(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=REPOSITORY, check=True)
    site = tmp_path / "site"
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    assert (site / "lightning_debias/py.typed").exists()
    entries = configparser.ConfigParser()
    entries.read(next(site.glob("*.dist-info/entry_points.txt")))
    scripts = entries["console_scripts"]
    assert scripts["lightning"] == scripts["lightning-debias"]

    module, function = scripts["lightning"].split(":")
    program = f"import {module} as cli; print(cli.__file__); cli.{function}()"
    arguments = "fit --config examples/quickstart.yaml --trainer.fast_dev_run true"
    printed = subprocess.check_output(
        [sys.executable, "-c", program, *arguments.split()],
        env=os.environ | {"PYTHONPATH": str(site), "PYTHONUTF8": "1"},
        encoding="utf-8",
    )
    assert printed.startswith(str(site))
    assert "AP by class" in printed
