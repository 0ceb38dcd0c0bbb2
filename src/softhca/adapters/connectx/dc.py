"""A program's QPs for the dynamically connected (DC) transport, which transport/dc_initiator.py explains.

The verbs know DC only as "a vendor's own type of QP". The provider's flags say whether it is an initiator
(DCI) or a target (DCT). A DCI is an ordinary QP, whose work queue elements each have an address vector.
"""

from dataclasses import replace

from softhca.adapters.connectx.abi import Mlx5CreateQp, Mlx5ModifyQpResponse, Mlx5QpFlags
from softhca.adapters.connectx.qp import ConnectXQp
from softhca.transport.attributes import QpAttributes
from softhca.transport.codes import QpState
from softhca.verbs.errors import invalid
from softhca.verbs.qp import QpInit
from softhca.verbs.user import UserCall
from softhca.wire.opcodes import Service


def with_dc_role(init: QpInit, request: Mlx5CreateQp) -> QpInit:
    roles = request.flags & (Mlx5QpFlags.DCI | Mlx5QpFlags.DCT)
    if roles.bit_count() != (init.service is Service.DC):
        raise invalid("a QP of type IBV_QPT_DRIVER, and no other, must be either a DCI or a DCT")
    return replace(init, is_target=True, dc_key=request.access_key) if roles == Mlx5QpFlags.DCT else init


class ConnectXDct(ConnectXQp):
    """A real card creates a DCT only on its way to RTR, so the program learns the number then."""

    def _modify(self, change: QpAttributes, current: QpState, user: UserCall | None) -> None:
        super()._modify(change, current, user)
        if user is not None and change.state is QpState.RTR:
            response = Mlx5ModifyQpResponse(response_length=Mlx5ModifyQpResponse.SIZE, dct_number=self.number)
            user.response = bytes(response)
