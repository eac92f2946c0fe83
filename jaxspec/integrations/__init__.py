"""jaxspec inside other tools. Each module needs its tool, which the extra of that name installs."""
