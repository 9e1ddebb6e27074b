"""Running plans on the CPU. No compiler is imported here."""
