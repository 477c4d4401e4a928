from support import run_cli, run_failing


def build_export_command(model_path, directory):
    return "coordinator", "export", model_path, "--target", "phone", "-o", directory


def test_export_does_not_overwrite_user_file(files, tmp_path):
    (tmp_path / "README.md").write_text("the user's notes")
    error_message = run_failing(*build_export_command(files / "seed.tflite", tmp_path))
    assert "README.md has content that no export wrote" in error_message
    assert [path.name for path in tmp_path.iterdir()] == ["README.md"]


def test_repeated_export_preserves_edited_asset(files, tmp_path):
    run_cli(*build_export_command(files / "seed.tflite", tmp_path))
    old_model = (tmp_path / "phone.tflite").read_bytes()
    asset_path = tmp_path / "fedloc/example/MainActivity.java"
    asset_path.write_text("edited")
    for _ in range(2):
        result = run_cli(*build_export_command(files / "model.tflite", tmp_path))
        assert "Keeping your changes" in result.stderr
    assert asset_path.read_text() == "edited"
    assert (tmp_path / "phone.tflite").read_bytes() != old_model
