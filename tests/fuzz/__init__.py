"""Fuzz targets for all that softhca parses. Each takes bytes, and raises if it has found a bug."""

INPUT_SIZE = 2000


def targets():
    from fuzz import devx, ethernet, files, links, management, memory, methods, netlink, notes, verbs, xrc_dc

    found = (verbs.uverbs, verbs.queue_entries, management.umad, management.rdma_cm, management.roce)
    found += (memory.memory_changes, netlink.netlink, files.vfio_user, files.topology, methods.ioctl_methods)
    found += (xrc_dc.xrc_and_dc, devx.devx, notes.sanitizer_notes, ethernet.guest_frames, links.slow_links)
    return {target.__name__: target for target in found}
