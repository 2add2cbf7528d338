from importlib import import_module

from forerun.text import rendering


def test_templates_render_after_transformers_has_imported_itself_again(monkeypatch):
    import_module("transformers.processing_utils")  # as any program that loads a model with transformers does
    monkeypatch.setattr(rendering, "_ALIAS", "_transformers_for_this_test")
    render = rendering.create_renderer("{{ messages[0].content }}!", {})
    assert render([{"role": "user", "content": "Hi"}], tokenize=False) == "Hi!"
