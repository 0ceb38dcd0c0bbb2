"""Links with a capacity, and the flow control that keeps them from losing packets (IBA 7.6 and 7.9).

An Ethernet switch drops what does not fit its buffers. An InfiniBand port instead sends a packet only when it
knows that the other end has room for it. That room is counted in *credits*, separately for each virtual lane
(VL) of a link. When a buffer stays full, the link before it stops, and so fills the buffer before that. This
*back pressure* reaches the sending adapter, which then holds its queue pairs (QPs) back.

    QPs          adapter's port                          switch                            adapter
     o --.     .-- lane 0 --.                    .-- lane 0 --.
     o --+-----+            +-- arbiter ==link==>+            +-- arbiter ======link======>
     o --'     '-- lane 1 --'                    '-- lane 1 --'
    senders.py    lane.py     arbiter.py  <----- credits

transmitter.py joins these parts for one port, with the durations of timing.py and the time of clock.py.
deadlock.py finds lanes that wait for each other, and flow_control.py sets all this up. Without `--slowdown`
or a `rate=` fault, no port has a transmitter, and a packet crosses a link in a plain call.
"""
