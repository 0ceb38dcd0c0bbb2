"""The adapters. Each translates its own queue formats, contexts and events; none holds protocol logic."""
