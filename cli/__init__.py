"""The `dsource` command. Its flags are the public interface; it exports no Python names."""

__all__: list[str] = []
