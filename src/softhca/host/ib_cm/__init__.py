"""Communication management (IBA 12): how two QPs find each other, over QP1."""
