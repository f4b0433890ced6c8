"""The values that the shell completes. Each function imports its source only when the shell asks."""


def complete_setting_keys() -> list[str]:
    """Return each recipe key, followed by `=`."""
    from robustseg.config.schema import ALL_KEYS

    return [f"{key}=" for key in ALL_KEYS]


def complete_recipe_names() -> list[tuple[str, str]]:
    """Return each preset's name and description."""
    from robustseg.config.presets import recipes

    return list(recipes().items())
