import pacrl_torch as pacrl


def test_every_public_name_loads_and_is_on_the_api_page(repository):
    page = (repository / "docs" / "api.md").read_text(encoding="utf-8")
    assert [name for name in pacrl.__all__ if f"`{name}`" not in page] == []
    assert all(getattr(pacrl, name).__doc__ for name in pacrl.__all__)
