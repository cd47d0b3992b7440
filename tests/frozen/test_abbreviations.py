"""argparse takes any unambiguous start of a flag, so a new flag can break a released script."""

import pytest

from _keras_capsules_flags import build_parser

_SHARED = {"--class-names": "a", "--input-scale": "1", "--input-offset": "1", "--verbose": None}
# The flags of the first release, each with a value.
RELEASED = {
    ("train",): {
        **{f"--{x}": "8" for x in ("data", "image-size", "epochs", "batch-size", "seed", "out")},
        **dict.fromkeys(["--augment", "--no-augment", "--balance", "--overwrite", "--verbose"]),
        **dict.fromkeys(["--decoder", "--no-decoder"]),
        "--validation-split": "0.1",
        "--model": "capsnet",
        "--recipe": "accurate",
        "--strategy": "mirrored",
        "--precision": "mixed_float16",
    },
    ("evaluate", "run"): {**_SHARED, "--data": "a", "--split": "all", "--format": "csv"},
    ("predict", "run", "1.png"): {**_SHARED, "--format": "csv"},
    ("export", "run"): {
        **_SHARED,
        **{f"--{x}": "1" for x in ("data", "batch-size", "min-agreement", "c-header")},
        **dict.fromkeys(["--float-routing", "--overwrite"]),
        "--quantization": "int8",
    },
}


@pytest.mark.parametrize("command", RELEASED, ids=lambda each: each[0])
def test_abbreviations_keep_their_meaning(command):
    parser, flags = build_parser(), RELEASED[command]
    needed = ["--data", "b"] * (command[0] == "evaluate")

    def parsed(flag, value):
        return parser.parse_args([*command, *needed, flag, *filter(None, [value])])

    for flag, value in flags.items():
        for start in (flag[:end] for end in range(3, len(flag))):
            if sum(each.startswith(start) for each in flags) == 1:
                assert parsed(start, value) == parsed(flag, value), start
