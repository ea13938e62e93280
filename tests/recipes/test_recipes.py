"""`megatrain recipe`."""

import gzip
import struct

import numpy as np
import PIL.Image
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatrain import InputError, load_model
from megatrain.commands.main import main
from megatrain.data.tables.cells import read_numbers
from megatrain.recipes.memory_gan.config import MemoryGanSettings
from megatrain.recipes.memory_gan.images import read_images
from megatrain.recipes.memory_gan.model import SlotMemory
from tests.comparing import assert_close
from tests.helpers import flags, records, stored_tensors

PIXELS = np.random.default_rng(0).integers(256, size=(20, 8, 8), dtype=np.uint8)
SMALL = {"image_size": 8, "channels": 2, "memory_size": 24, "key_size": 4, "nearest_slots": 3, "log_interval": 1}
SMALL |= {"global_batch_size": 6, "micro_batch_size": 3, "epochs": 2, "precision": "fp32"}


def idx(pixels):
    return struct.pack(">4B3I", 0, 0, 8, 3, *pixels.shape) + pixels.tobytes()


def recipe(name, *words, **keywords):
    return main(["recipe", name, *words, *flags(**keywords)])


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    (path := tmp_path_factory.mktemp("images") / "images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(PIXELS)))
    return path


@pytest.mark.slow
def test_the_linear_form_reaches_least_squares(tmp_path):
    chance = np.random.default_rng(0)
    x = chance.normal(size=(200, 3)) @ [[100, 1, 0], [0, 1, 0.01], [0, 0, 0.01]] + [500, -3, 1]
    y = x @ [0.02, -1.5, 80] + 7 + chance.normal(size=200)
    np.savetxt(
        tmp_path / "table.csv", np.c_[np.arange(200), y, x], delimiter=",", header="id,target,a,b,c", comments=""
    )
    run = {
        "hidden_layers": 0,
        "split": "1",
        "global_batch_size": 200,
        "micro_batch_size": 200,
        "epochs": 300,
        "lr": 0.1,
    }
    assert (
        recipe(
            "regression",
            data_path=tmp_path / "table.csv",
            save=tmp_path / "run",
            save_epoch=300,
            sample_interval=300,
            precision="fp32",
            **run,
        )
        == 0
    )
    solution, (residual,), *_ = np.linalg.lstsq(np.c_[x, np.ones(200)], y)
    found = [
        float(line.split()[0]) for line in (tmp_path / "run/samples/coefficients-0000300.txt").read_text().splitlines()
    ]
    assert found == pytest.approx(solution, rel=1e-3)
    assert load_model(tmp_path / "run").predict(x) == pytest.approx(x @ solution[:-1] + solution[-1], abs=0.01)
    assert records(tmp_path / "run", "train")[-1]["metrics"]["mse"] == pytest.approx(residual / 200, rel=1e-5)


def test_the_memory_gan_keeps_its_curve_and_memory_on_any_layout_and_through_a_resume(images, tmp_path, pair):
    assert recipe("memory-gan", data_path=images, save=tmp_path / "one", **SMALL) == 0
    for engine in ({"zero_stage": 3}, {"engine": "ddp"}, {"zero_stage": 2}):
        assert (
            pair(recipe, "memory-gan", data_path=images, save=tmp_path / "two", exit_interval=2, **SMALL, **engine) == 0
        )
    one, two = (records(tmp_path / name, "train") for name in ("one", "two"))
    assert_close([entry["loss"] for entry in two], [entry["loss"] for entry in one], 1e-3)
    assert {"discriminator/real_accuracy", "discriminator/fake_accuracy", "discriminator/mean_age"} <= one[0][
        "metrics"
    ].keys()
    one, two = (stored_tensors(tmp_path / name / "global_step6") for name in ("one", "two"))
    for part in ("keys", "values", "ages", "histogram"):
        name = f"weights/discriminator.memory.{part}"
        torch.testing.assert_close(two[name], one[name], atol=1e-3, rtol=1e-3)
    assert PIL.Image.open(tmp_path / "two/samples/grid-0000006.png").size == (100, 100)
    assert load_model(tmp_path / "two/best").draw(3).shape == (3, 1, 8, 8)


@pytest.mark.parametrize("flag", ["--no-memory", "--no-em", "--no-conditioning", "--preset=paper", "--bf16"])
@pytest.mark.slow
def test_each_form_of_the_gan_trains_and_resumes_only_as_itself(images, tmp_path, flag, capsys):
    run = {"data_path": images, "save": tmp_path, **SMALL, "epochs": 1}
    if flag == "--bf16":
        del run["precision"]
    assert recipe("memory-gan", flag, eval_interval=2, **run) == 0
    assert [entry["iteration"] for entry in records(tmp_path, "epoch")] == [2, 3]
    assert not records(tmp_path, "skip")
    assert recipe("memory-gan", **run) == (0 if flag == "--bf16" else 2)
    assert flag == "--bf16" or "can't be resumed" in capsys.readouterr().err


def memory_of(keys, values, **keywords):
    settings = {
        "memory_size": len(keys),
        "key_size": 2,
        "nearest_slots": 2,
        "concentration": 5.0,
        "smoothing": 1e-8,
    } | keywords
    memory = SlotMemory(MemoryGanSettings(**settings))
    memory.keys, memory.values = torch.tensor(keys), torch.tensor(values)
    memory.ages, memory.histogram = torch.tensor([0.0, 1.0, 7.0]), torch.tensor([1.0, 3.0, 2.0])
    return memory


KEYS, QUERY = [[1.0, 0.0], [0.0, 1.0], [-1.0, 0.0]], torch.tensor([[0.8, 0.6]])


def test_a_worked_example_of_reading_and_writing():
    memory = memory_of(KEYS, [1.0, 0.0, 1.0])
    assert memory(QUERY).item() == pytest.approx(np.exp(4) / (np.exp(4) + 3 * np.exp(3)), abs=1e-3)
    assert memory.real_keys(torch.tensor([0.0, 0.3, 0.4, 0.99]))[:, 0].tolist() == [1, 1, -1, -1]
    memory.write(QUERY, torch.ones(1))  # the one real slot among the two nearest takes all the responsibility
    assert memory.histogram.tolist() == pytest.approx([1.5, 3, 2])
    assert memory.keys[0].tolist() == pytest.approx(np.array([1.3, 0.6]) / np.hypot(1.3, 0.6))
    assert memory.ages.tolist() == [0, 2, 8]

    memory = memory_of(KEYS, [0.0, 0.0, 1.0])
    memory.write(QUERY, torch.ones(1))  # none is real, so the oldest is written
    assert (memory.keys[2].tolist(), memory.ages.tolist()) == (QUERY[0].tolist(), [1, 2, 0])

    memory = memory_of(KEYS, [1.0, 0.0, 1.0], em=False)
    memory.write(QUERY, torch.ones(1))
    assert memory.keys[0].tolist() == pytest.approx(np.array([1.8, 0.6]) / np.hypot(1.8, 0.6))


def test_idx_files_and_folders_of_pictures_give_the_same_pixels(images, tmp_path):
    for number, each in enumerate(PIXELS):
        picture = PIL.Image.fromarray(each.astype(np.uint16) * 257 if number == 1 else each)
        (picture.convert("RGBA") if number == 2 else picture).save(tmp_path / f"{number:02d}.PNG")
    (tmp_path / "._00.png").write_text("what macOS leaves")
    for path in (images, images.parent, tmp_path):
        assert (read_images(str(path), 8) == PIXELS[:, None]).all()
    PIL.Image.new("RGB", (30, 20), "red").save(tmp_path / "red.bmp")
    assert read_images(str(tmp_path), 4)[-1, :, 0, 0].tolist() == [255, 0, 0]
    (tmp_path / "cut.png").write_bytes((tmp_path / "00.PNG").read_bytes()[:60])
    with pytest.raises(InputError, match=r"cut\.png is no readable image"):
        read_images(str(tmp_path), 8)


@given(st.integers(0, len(idx(PIXELS)) - 1), st.booleans())
def test_a_cut_idx_file_is_refused(tmp_path_factory, length, is_zipped):
    content = gzip.compress(idx(PIXELS)) if is_zipped else idx(PIXELS)
    (path := tmp_path_factory.mktemp("cut") / "images").write_bytes(content[:length])
    with pytest.raises(InputError, match="images"):
        read_images(str(path), 8)


numbers = st.floats(-1e9, 1e9) | st.integers(-99, 99)


@given(st.lists(st.tuples(numbers, numbers, numbers), min_size=1, max_size=5), st.sampled_from(",\t"), st.booleans())
def test_a_table_of_numbers_is_read_with_or_without_a_header(tmp_path_factory, rows, separator, has_header):
    path = tmp_path_factory.mktemp("table") / ("t.csv" if separator == "," else "t.tsv")
    path.write_text("".join(separator.join(map(str, row)) + "\n" for row in [("p", "q", "r")] * has_header + rows))
    assert read_numbers(str(path), None, (), None)[1].tolist() == [list(row) for row in rows]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["regresion"], "did you mean regression?"),
        (["regression"], "give --data-path"),
        (["regression", "--data-path", "TABLE"], "line 3: column b holds 'n/a'"),
        (["regression", "--data-path", "TABLE", "--swiglu"], "--swiglu True is for language models"),
        (["memory-gan", "--data-path", "TABLE"], "holds no images"),
    ],
)
def test_mistakes_are_named(tmp_path, capsys, words, message):
    (tmp_path / "t.csv").write_text("a,b\n1,2\n3,n/a\n")
    assert main(["recipe", *(str(tmp_path / "t.csv") if word == "TABLE" else word for word in words)]) == 2
    assert message in capsys.readouterr().err
