"""What imports work out is kept between rehearsals, and is never out of date."""

import pytest

SCRIPT = """
    import sys, torch
    sys.path.append("site-packages")
    import plain
    print("found", plain.ANSWER, plain.where.__code__.co_filename)
"""


@pytest.mark.cold
def test_bytecode_is_kept_and_follows_an_edit_or_a_damaged_entry(project):
    shelf = project.folder.parent / "cache" / "imports"
    for answer in (1, 2, 2):
        source = project.write("site-packages/plain.py", f"ANSWER = {answer}\ndef where(): pass")
        assert f"found {answer} {source}" in project.rehearse(SCRIPT).log
        kept = [path for path in shelf.glob("*/*") if b"ANSWER" in path.read_bytes()]
        assert len(kept) == 1
        if answer == 2:
            kept[0].write_bytes(kept[0].read_bytes()[:20])
    assert not list(project.folder.rglob("*.pyc"))


@pytest.mark.cold
def test_kept_list_of_models_is_the_one_that_transformers_finds(project):
    script = """
        import os, transformers
        from transformers.utils.import_utils import define_import_structure as define
        folder = os.path.join(os.path.dirname(transformers.__file__), "models")
        print("read", define.__wrapped__.cache_info().misses > 0)
        assert define(folder, prefix="models") == define.__wrapped__(folder, prefix="models")
        print("alike")
    """
    assert "read True" in project.rehearse(script).log
    assert "read False\nalike" in project.rehearse(script).log


@pytest.mark.cold
def test_dataclasses_work_alike_with_their_kept_methods(project):
    script = """
        import dataclasses, torch
        @dataclasses.dataclass(frozen=True, order=True)
        class Settings:
            width: int = {}
        print("made", Settings(), Settings(2) < Settings(3), torch.ones(1).cuda().shape)
    """
    for width in (4, 5):
        assert f"made Settings(width={width}) True" in project.rehearse(script.format(width)).log
    assert any(b"width" in path.read_bytes() for path in project.folder.parent.glob("cache/imports/*/*"))
