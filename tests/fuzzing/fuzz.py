"""Coverage-guided fuzzing: `python -m tests.fuzzing.fuzz TARGET -max_total_time=180`.

It needs `pip install atheris`. Further flags are libFuzzer's. It goes on after a finding, and
leaves one input for each place that raised in the current folder; add those to `findings/`.
"""

import importlib
import logging
import sys
import tempfile
import traceback
from pathlib import Path

import atheris


def main(name, *options):
    importlib.import_module("tensorflow")  # Before the hook, which would make that take minutes.
    with atheris.instrument_imports(include=["tfrl", "clevercsv"]):
        from tests.fuzzing import targets
    logging.disable()
    target, places = targets.TARGETS[name], set()
    with tempfile.TemporaryDirectory() as scratch:
        targets.unpack_examples(folder := Path(scratch))
        (corpus := folder / "corpus").mkdir()
        for number, sample in enumerate(targets.samples_of(target, folder)):
            (corpus / str(number)).write_bytes(sample)

        def one(data):
            try:
                targets.accepts(target, folder, data)
            except Exception as error:
                place = type(error), *traceback.extract_tb(error.__traceback__)[-1][:2]
                if place not in places:
                    places.add(place)
                    traceback.print_exc()
                    Path(f"{name}-{len(places)}").write_bytes(data)

        atheris.Setup([name, str(corpus), "-timeout=10", "-print_final_stats=1", *options], one)
        atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
