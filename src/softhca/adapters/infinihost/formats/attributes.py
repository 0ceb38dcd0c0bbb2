"""Converts the attributes of a queue pair (QP) to and from the card's QP context."""

from softhca.adapters.infinihost.formats.addresses import AddressFormat
from softhca.adapters.infinihost.formats.contexts import (
    DRAINING,
    MIGRATION_CODES,
    STATE_CODES,
    OptionalField,
    QpContext,
)
from softhca.transport.attributes import AlternatePath, QpAttributes
from softhca.transport.codes import Access, MigrationState, QpState
from softhca.verbs.numbers import log2, power_of_two
from softhca.wire.headers import MTU_BY_CODE, MTU_CODES

# Attributes that the context and its primary path hold as they are, by the field's name.
CONTEXT_FIELDS = {
    "qkey": "qkey",
    "retry_cnt": "retry_count",
    "rq_psn": "rq_psn",
    "sq_psn": "sq_psn",
    "min_rnr_timer": "min_rnr_timer",
    "dest_qpn": "dest_qpn",
}
PATH_FIELDS = ("port", "pkey_index", "timeout", "rnr_retry")
ACCESS_FIELDS = {
    Access.REMOTE_READ: "allows_read",
    Access.REMOTE_WRITE: "allows_write",
    Access.REMOTE_ATOMIC: "allows_atomic",
}
OPTIONAL_BITS = {
    "alt_path": OptionalField.ALTERNATE_PATH,
    "access_flags": OptionalField.ACCESS,
    "pkey_index": OptionalField.PKEY_INDEX,
    "qkey": OptionalField.QKEY,
    "min_rnr_timer": OptionalField.MIN_RNR_TIMER,
    "av": OptionalField.PRIMARY_PATH,
    "max_qp_rd_atomic": OptionalField.MAX_RD_ATOMIC,
    "max_dest_rd_atomic": OptionalField.MAX_DEST_RD_ATOMIC,
    "path_mig_state": OptionalField.MIGRATION,
    "port": OptionalField.PORT,
    "retry_cnt": OptionalField.RETRY_COUNT,
    "timeout": OptionalField.TIMEOUT,
    "rnr_retry": OptionalField.RNR_RETRY,
}
STATES = {code: state for state, code in STATE_CODES.items()} | {DRAINING: QpState.SQD}
MIGRATIONS = {code: state for state, code in MIGRATION_CODES.items()}


def read_attributes(context: QpContext, addresses: AddressFormat, port: int) -> QpAttributes:
    """Returns every attribute in the context. The MTU is None if its code is not valid.

    `port` is the one that the QP uses, since a driver need not repeat it in a new primary path.
    """
    primary, alternate = context.primary, context.alternate
    return QpAttributes(
        state=STATES.get(context.state),
        access_flags=sum(flag for flag, name in ACCESS_FIELDS.items() if getattr(context, name)),
        av=addresses.read(primary, port),
        alt_path=AlternatePath(
            addresses.read(alternate, alternate.port), alternate.port, alternate.pkey_index, alternate.timeout
        ),
        path_mtu=MTU_BY_CODE.get(context.mtu),
        max_qp_rd_atomic=1 << context.log_max_rd_atomic,
        max_dest_rd_atomic=1 << context.log_max_dest_rd_atomic,
        path_mig_state=MIGRATIONS.get(context.migration, MigrationState.MIGRATED),
        **{name: getattr(primary, name) for name in PATH_FIELDS},
        **{name: getattr(context, field) for name, field in CONTEXT_FIELDS.items()},
    )


def write_attributes(context: QpContext, attributes: QpAttributes, addresses: AddressFormat) -> None:
    """Writes the attributes that are not None, and leaves the other fields as they are."""
    given = attributes.given()
    if attributes.av is not None:
        addresses.write(context.primary, attributes.av)
    for name in given & CONTEXT_FIELDS.keys():
        setattr(context, CONTEXT_FIELDS[name], getattr(attributes, name))
    for name in given.intersection(PATH_FIELDS):
        setattr(context.primary, name, getattr(attributes, name))
    if attributes.state is not None:
        context.state = STATE_CODES[attributes.state]
    if attributes.access_flags is not None:
        for flag, name in ACCESS_FIELDS.items():
            setattr(context, name, bool(attributes.access_flags & flag))
    if (alternate := attributes.alt_path) is not None:
        addresses.write(context.alternate, alternate.av)
        context.alternate.pkey_index, context.alternate.timeout = alternate.pkey_index, alternate.timeout
    if attributes.path_mtu is not None:
        context.mtu = MTU_CODES[attributes.path_mtu]
    if attributes.max_qp_rd_atomic is not None:
        context.log_max_rd_atomic = log2(power_of_two(attributes.max_qp_rd_atomic))
    if attributes.max_dest_rd_atomic is not None:
        context.log_max_dest_rd_atomic = log2(power_of_two(attributes.max_dest_rd_atomic))
    if attributes.path_mig_state is not None:
        context.migration = MIGRATION_CODES[attributes.path_mig_state]
