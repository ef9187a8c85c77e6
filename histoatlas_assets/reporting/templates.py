"""The Jinja environment of the report and the explorer."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from histoatlas_assets.reporting import formatting


def create_template_environment(package: str) -> Environment:
    """Create an environment that loads ``package``'s templates, escapes every value and rejects undefined names."""
    environment = Environment(
        loader=PackageLoader(package),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals["formatting"] = formatting
    environment.filters.update(
        format_number=formatting.format_number,
        format_estimate=formatting.format_estimate,
        format_p_value=formatting.format_p_value,
        format_count=formatting.format_count,
        format_percent=formatting.format_percent,
    )
    return environment
