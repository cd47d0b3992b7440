import numpy as np
import pytest
from PIL import Image

import keras_capsules as kc
from tests.datasets.masks.samples import COLOURS, blocks, save, write_pairs
from tests.support import to_numpy


def assert_masks_fit_images(data, count):
    pairs = [
        pair
        for x, y in [(data.x_train, data.y_train), (data.x_test, data.y_test)]
        for pair in zip(x.whole, y.whole, strict=True)
    ]
    assert len({image.path for image, _ in pairs}) == count
    for image, mask in pairs:
        assert np.mean(np.round((image[:][..., 0] * 255 - 40) / 80) == mask[:]) > 0.99


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/{}.png", "masks/{}.png"),
        ("set/JPEGImages/2007_{}.jpg", "set/SegmentationClass/2007_{}.png"),
        ("{}.png", "{}_mask.gif"),
        ("exp{}.jpg", "exp{}.png"),
        ("scans/img{}.tif", "Ground Truth/MASK{:03}.TIF"),
        ("patient{}/image.png", "patient{}/label.png"),
        ("train/{}.png", "trainannot/{}.png"),
        ("training/images/{}_training.tif", "training/1st_manual/{}_manual1.gif"),
        ("leftImg8bit/train/ulm/ulm_{}_leftImg8bit.png", "gtFine/train/ulm/ulm_{}_gtFine_ids.png"),
        ("Image_{}L.jpg", "Image_{}L_1stHO.png"),
        ("{}_sat.jpg", "{}_mask.png"),
        ("images/target_{}.png", "masks/target_{}.png"),
        ("face_masks/photos/{}.png", "face_masks/labels/{}_L.png"),
    ],
)
def test_layouts(image, mask, rng, tmp_path):
    write_pairs(tmp_path, *blocks(rng, 11), image, mask)
    assert_masks_fit_images(kc.datasets.load_masks(tmp_path), 11)


@pytest.mark.parametrize("folders", ["{0}/{1}", "{1}/{0}", "{0}_{1}"])
def test_given_splits_may_reuse_names(folders, rng, tmp_path):
    for split, count in {"train": 4, "val": 1, "test": 2}.items():
        names = (folders.format(split, kind) + "/{}.png" for kind in ("images", "masks"))
        write_pairs(tmp_path, *blocks(rng, count), *names)
    data = kc.datasets.load_masks(tmp_path)
    assert [len(each) for each in (data.x_train, data.x_val, data.x_test)] == [4, 1, 2]
    assert_masks_fit_images(data, 6)


@pytest.mark.parametrize("suffix", ["png", "gif", "tif"])
@pytest.mark.parametrize("form", ["indices", "greys", "palette", "colours"])
def test_forms_of_masks(form, suffix, rng, tmp_path):
    images, masks = blocks(rng, 5)
    # A GIF's palette is then shorter than the others'.
    images[0], masks[0] = images[0].clip(120), masks[0].clip(1)
    stored = {"greys": masks * 127, "colours": COLOURS[[0, 2, 1]][masks]}.get(form, masks)
    palette = COLOURS[[0, 2, 1] if suffix == "gif" else ...] if form == "palette" else None
    write_pairs(tmp_path, images, stored, mask=f"masks/{{}}.{suffix}", palette=palette)
    assert_masks_fit_images(kc.datasets.load_masks(tmp_path), 5)


@pytest.mark.parametrize("form", ["0/255", "bits", "16 bits", "black paint", "pale paint"])
def test_forms_of_binary_masks(form, rng, tmp_path):
    images, masks = blocks(rng, 5, classes=2)
    stored = {
        "0/255": masks * 255,
        "bits": masks > 0,
        "16 bits": masks * np.uint16(65535),
        "black paint": masks[..., None] * np.array([0, 0, 0, 255], "uint8"),
        "pale paint": masks[..., None] * np.array([0, 255, 0, 100], "uint8"),
    }
    data = kc.datasets.load_masks(write_pairs(tmp_path, images, stored[form]))
    assert data.class_names == ("background", "foreground")
    assert_masks_fit_images(data, 5)


def test_soft_edges_are_cut_in_the_middle(rng, tmp_path):
    images, masks = blocks(rng, 5, classes=2)
    masks = masks * 255
    masks[:, 0] = np.abs(masks[:, 0] - rng.integers(128, size=masks[:, 0].shape))
    with pytest.warns(UserWarning, match="from 128 up"):
        assert_masks_fit_images(kc.datasets.load_masks(write_pairs(tmp_path, images, masks)), 5)


def test_void_and_named_classes(rng, tmp_path):
    images, masks = blocks(rng, 5)
    masks[:, 0] = 255
    data = kc.datasets.load_masks(write_pairs(tmp_path, images, masks))
    assert data.class_names == ("0", "1", "2")
    assert (data.y_train[:][:, 0] == 255).all()
    data = kc.datasets.load_masks(tmp_path, classes={2: "car", 0: "road", 255: "car"}, void=1)
    assert data.class_names == ("road", "car")
    assert data.mask_values == {"2": 1, "0": 0, "255": 1, "1": 255}
    assert data.class_pixels().sum() == (data.y_train[:] != 255).sum()


def test_1_beside_255_is_named(rng, tmp_path):
    images, masks = blocks(rng, 5, classes=2)
    write_pairs(tmp_path, images, [masks[0], *(masks[1:] * 255)])
    with pytest.warns(UserWarning, match="both are the foreground"):
        assert_masks_fit_images(kc.datasets.load_masks(tmp_path), 5)


def test_an_empty_mask_with_a_clear_corner(rng, tmp_path):
    images, masks = blocks(rng, 5, classes=2)
    images[0], masks[0] = 40, 0
    rgba = 255 * np.stack([masks, masks, masks, np.ones_like(masks)], -1)
    rgba[0, 0, 0] = 0
    assert_masks_fit_images(kc.datasets.load_masks(write_pairs(tmp_path, images, rgba)), 5)


def test_thin_lines_that_were_shrunk(rng, tmp_path):
    lines = (rng.random((5, 48, 64)) < 0.1).astype("uint8") * 255
    masks = [np.asarray(Image.fromarray(each).reduce(2)) for each in lines]
    with pytest.warns(UserWarning, match="from 128 up"):
        data = kc.datasets.load_masks(write_pairs(tmp_path, blocks(rng, 5)[0], masks))
    assert data.class_names == ("background", "foreground")


@pytest.mark.parametrize(
    ("values", "classes"), [((0, 50, 255), 3), ((0, 1, 2, 65535), 3), ((0, 7, 15, 255), 3)]
)
def test_the_last_value_is_void_among_indices_alone(values, classes, rng, tmp_path):
    images, masks = blocks(rng, 5, classes=len(values))
    write_pairs(tmp_path, images, np.array(values, "uint16")[masks])
    assert kc.datasets.load_masks(tmp_path).num_classes == classes


@pytest.mark.parametrize("pattern", ["b/", "set/b", "b/*.PNG", "{}/set/b"])
def test_masks_may_be_named_by_a_path(pattern, rng, tmp_path):
    write_pairs(tmp_path / "set", *blocks(rng, 5), "a/{}.png", "b/{}.png")
    assert_masks_fit_images(kc.datasets.load_masks(tmp_path, masks=pattern.format(tmp_path)), 5)


def test_the_background_comes_first(rng, tmp_path):
    images, masks = blocks(rng, 5, classes=2)
    write_pairs(tmp_path, images, 255 - 255 * masks)
    data = kc.datasets.load_masks(tmp_path, classes={0: "ink", 255: "Background"})
    assert data.class_names == ("Background", "ink")
    assert_masks_fit_images(data, 5)


@pytest.mark.parametrize("void", [(255, 0, 0), [255, 0, 0], (0, 11, 255)])
def test_three_numbers_may_be_a_colour(void, rng, tmp_path):
    with pytest.raises(ValueError, match="plainly one colour"):
        kc.datasets.load_masks(write_pairs(tmp_path, *blocks(rng, 2)), void=void)


@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_jpeg_masks_must_be_black_and_white(mode, rng, tmp_path):
    images, masks = blocks(rng, 5, classes=2)
    stored = masks if mode == "L" else masks[..., None].repeat(3, -1)
    data = kc.datasets.load_masks(write_pairs(tmp_path, images, stored * 255, mask="masks/{}.jpg"))
    assert data.class_names == ("background", "foreground")
    assert_masks_fit_images(data, 5)
    three = blocks(rng, 1, (12, 16))[1][0].repeat(2, 0).repeat(2, 1)
    for wrong in (three, three * 127, COLOURS[three]):
        save(tmp_path / "masks/1.jpg", wrong)
        with pytest.raises(ValueError, match=r"1.jpg.*JPEG blurs labels"):
            kc.datasets.load_masks(tmp_path)


def test_masks_that_once_were_jpeg(rng, tmp_path):
    images, masks = blocks(rng, 5, classes=2)
    noisy = np.abs(masks * 255 - rng.integers(6, size=masks.shape)).astype("uint8")
    with pytest.warns(UserWarning, match="from 128 up"):
        assert_masks_fit_images(kc.datasets.load_masks(write_pairs(tmp_path, images, noisy)), 5)


def test_void_in_the_unused_part_of_a_palette(rng, tmp_path):
    images, masks = blocks(rng, 5)
    masks[1:, 0] = 255
    palette = np.pad(COLOURS, [(0, 253), (0, 0)])
    write_pairs(tmp_path, images, masks, palette=palette)
    save(tmp_path / "masks/1.png", COLOURS[masks[0]])
    data = kc.datasets.load_masks(tmp_path)
    for each in data.y_train.whole:
        assert np.array_equal(each[:], masks[int(each.path.stem) - 1])


@pytest.mark.parametrize(
    "options",
    [{"void": 2}, {"void": "#000000"}, {"void": 2, "classes": {0: "sky", 1: "road"}}],
)
def test_numbers_are_indices_into_a_shared_palette(options, rng, tmp_path):
    images, masks = blocks(rng, 5)
    data = kc.datasets.load_masks(
        write_pairs(tmp_path, images, masks, palette=COLOURS[::-1]), **options
    )
    for each in data.y_train.whole:
        assert np.array_equal(each[:], np.array([0, 1, 255])[masks[int(each.path.stem) - 1]])


def test_predicted_masks_may_join_plain_ones(rng, tmp_path):
    images, masks = blocks(rng, 5)
    write_pairs(tmp_path, images, masks)
    write_pairs(tmp_path, images[:3], masks[:3], palette=COLOURS[::-1])
    data = kc.datasets.load_masks(tmp_path)
    assert data.class_names == ("0", "1", "2")
    assert_masks_fit_images(data, 5)


def test_the_slices_of_a_patient_stay_on_one_side(rng, tmp_path):
    for patient in range(5):
        write_pairs(tmp_path / f"patient{patient}", *blocks(rng, 4))
    data = kc.datasets.load_masks(tmp_path)
    assert len({each.path.parent for each in data.x_test.whole}) == 1
    assert len(data.x_test.whole) == 4


def test_a_stack_is_no_image(rng, tmp_path):
    images, masks = blocks(rng, 3)
    write_pairs(tmp_path, images, masks, "images/{}.tif")
    first, *others = map(Image.fromarray, images)
    first.save(tmp_path / "images/2.tif", save_all=True, append_images=others)
    with pytest.raises(ValueError, match=r"2.tif.*a stack of 3 pages"):
        kc.datasets.load_masks(tmp_path)


def test_faults_are_named(rng, tmp_path):
    images, masks = blocks(rng, 4)
    for split in ("train", "test"):
        write_pairs(tmp_path / split, images, masks)

    def assert_refused(message, **options):
        with pytest.raises(ValueError, match=message):
            kc.datasets.load_masks(tmp_path, **options)

    save(last := tmp_path / "test/masks/4.png", masks[3] * 7)
    assert_refused(r"test/masks/4.png' has the unknown value 7 in \d+ pixel")
    save(last, masks[3].T)
    assert_refused(r"4.png' is 32x24, and its image .* is 24x32")
    save(last, rng.integers(256, size=(24, 32, 3), dtype="uint8"))
    assert_refused(r"4.png' has \d+ colours")
    last.rename(last.with_stem("5"))
    assert_refused(r"1 image\(s\) without a mask: \S+4.png'; and 1 mask\(s\) .*5.png")
    last.with_stem("5").unlink()
    for split in ("train", "test"):
        write_pairs(tmp_path / split, images, masks, mask="2nd_manual/{}.png")
    assert_refused("ambiguous which mask.*`masks='2nd_manual'`")
    assert_masks_fit_images(kc.datasets.load_masks(tmp_path, masks="2nd_manual"), 8)


def test_tiles_stay_inside_and_count_each_pixel_once(rng, tmp_path):
    data = kc.datasets.load_masks(write_pairs(tmp_path, *blocks(rng, 5)), patch_size=20)
    x, y = data.x_train[:][..., 0], data.y_train[:]
    assert x.min() > 0
    assert np.bincount(y[y != 255].astype(int)).tolist() == data.class_pixels().tolist()
    np.testing.assert_allclose(x[y != 255] * 255, 40 + 80 * y[y != 255], atol=1e-3)


def test_resizing_invents_no_label(rng, tmp_path):
    images, masks = blocks(rng, 5, classes=2)
    folder = write_pairs(tmp_path, images, masks * 2)
    data = kc.datasets.load_masks(folder, image_size=(17, 45), classes={0: "a", 1: "b", 2: "c"})
    assert data.input_shape == (17, 45, 1)
    assert np.unique(data.y_train[:]).tolist() == [0, 2]


@pytest.mark.parametrize("augment", [False, ("shift", "rotate", "zoom", "flip", "crop")])
def test_patches_move_with_their_masks(augment, rng, tmp_path):
    images, masks = blocks(rng, 5, (20, 28), classes=2)
    images, masks = (each.repeat(4, 1).repeat(4, 2) for each in (images, masks * 2))
    write_pairs(tmp_path, images, masks)
    data = kc.datasets.load_masks(tmp_path, patch_size=(32, 48), classes={0: "a", 1: "b", 2: "c"})
    batches = data.batches(batch_size=36, augment=augment)
    (x, y), (again, _) = (to_numpy(tuple(next(iter(batches)))) for _ in range(2))
    assert x.shape == (36, 32, 48, 1)
    assert not np.array_equal(x, again)
    assert np.unique(y).tolist() == [0, 2, 255][: 2 + bool(augment)]
    is_labelled = y != 255
    assert np.mean(((x[..., 0] > 80 / 255) == (y == 2))[is_labelled]) > (
        0.995 if augment else 0.9999
    )
    assert not x[~is_labelled].any()
