"""Target: the notes that a program gives the sanitizer, among its work, commands and changes of memory."""

from mmap import PAGESIZE

from fuzz.draw import Draw
from fuzz.verbs import DATA_SIZE, User, lab_for
from softhca.api.options import ADAPTERS
from softhca.host.doorbell_area import MAILBOX_OFFSET, MailboxArea
from softhca.host.protocol import Change, MemoryRequest, RequestKind
from softhca.host.uverbs import abi
from softhca.host.uverbs.table import COMMANDS
from softhca.sanitizer.devices import ENDING_COMMANDS
from softhca.sanitizer.notes import Note, NotedBuffer, NoteKind
from softhca.scheduler import MILLISECOND
from softhca.verbs.commands import UverbsOpcode

MEMORY_REQUESTS = (RequestKind.BEGIN_MOVE, RequestKind.END_MOVE, RequestKind.BEGIN_LOSS, RequestKind.END_LOSS)
PROCESS_NOTES = (NoteKind.FREES, NoteKind.UNMAPS, NoteKind.REPLACES)


def give_note(user, draw):
    kind = draw.below(256) if draw.is_unusual() else draw.choice([*NoteKind, *[NoteKind.SENDS] * 4])
    data = bytes(draw.layout(Note)) + bytes(draw.layout(NotedBuffer)) * (kind == NoteKind.RECEIVES)
    if kind in PROCESS_NOTES:
        user.program.process.call(RequestKind.AWAITED_NOTE, draw.mangle(data), kind)
        return
    if kind == NoteKind.IN_MAILBOX:
        draw.hints["posted"] = [draw.below(256)]
        mailbox = draw.layout(MailboxArea, length=len(draw.mangle(data)), note=data)
        mailbox.kind = draw.choice(NoteKind)
        user.file.doorbells.area.write(MAILBOX_OFFSET, mailbox)
    user.program.call(RequestKind.AWAITED_NOTE, draw.mangle(data), kind)


def change_memory(user, draw):
    user.program.process.call(draw.choice(MEMORY_REQUESTS), draw.layout(MemoryRequest), draw.choice(Change))


def sanitizer_notes(data):
    draw = Draw(data)
    lab = lab_for(draw.choice(ADAPTERS), sanitize=True)
    try:
        user = User(lab, draw)
        arena = user.program.arena
        deregister = bytes(abi.UverbsHeader(command=UverbsOpcode.DEREG_MR))
        draw.hints |= {
            "command": [deregister + bytes(abi.Handle(handle=handle)) for handle in user.file.mrs.entries],
            "key": user.keys,
            "has_capacity": [1],
            "loads": [0, 1],
            "frames": [b"", arena.to_bytes(8, "little")],
            "end": [arena + 2 * PAGESIZE],
            "target": [arena + DATA_SIZE - 2 * PAGESIZE],
        }
        while draw:
            draw.choice([give_note, give_note, change_memory, lambda *_: user.post_some_work()])(user, draw)
            lab.run(MILLISECOND)
            user.revive_qps()
        for opcode in sorted(ENDING_COMMANDS) * 2:
            request = COMMANDS[opcode].details.request
            user.command(opcode, request(handle=draw.hints["handle"][opcode % len(draw.hints["handle"])]))
    finally:
        lab.end_programs()
        lab.findings.since(0)
