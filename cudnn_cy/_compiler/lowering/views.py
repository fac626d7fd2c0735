"""Views cost nothing unless a reshape needs other strides. Joining and padding are copies."""

from __future__ import annotations

from cudnn_cy._compiler import layouts, places
from cudnn_cy._compiler.partition import Group
from cudnn_cy._compiler.places import Buffer, Place
from cudnn_cy._compiler.schedule import Schedule, lowers
from cudnn_cy._ir import views


@lowers(*views.VIEWS)
def _view(schedule: Schedule, group: Group) -> None:
    node = group.last
    source = schedule.places[node.inputs[0]]
    viewed = places.view(node, source) or places.view(node, schedule.dense(source))
    assert viewed is not None
    schedule.places[node.output] = viewed


@lowers(views.ARRANGE)
def _arrange(schedule: Schedule, group: Group) -> None:
    node = group.last
    schedule.places[node.output] = schedule.dense(schedule.places[node.inputs[0]], node.params["order"])


def _whole(schedule: Schedule, group: Group) -> Place:
    y = group.last.output
    order = schedule.wanted.get(y) or layouts.leading_order(y.ndim, [schedule.places[x] for x in group.last.inputs])
    schedule.places[y] = schedule.allocate(y, order)
    return schedule.places[y]


@lowers(views.CAT)
def _cat(schedule: Schedule, group: Group) -> None:
    whole, axis, start = _whole(schedule, group), group.last.params["axis"], 0
    for x in group.last.inputs:
        part = whole.slice(views.with_axis((0,) * x.ndim, axis, start), x.shape, (1,) * x.ndim)
        schedule.copy(schedule.places[x], part)
        start += x.shape[axis]


@lowers(views.EMBED)
def _embed(schedule: Schedule, group: Group) -> None:
    whole, (x,), params = _whole(schedule, group), group.last.inputs, group.last.params
    if x.size != whole.size:
        schedule.copy(Place(Buffer("literal", data=params["fill"]), (), (), x.dtype), whole)
    schedule.copy(schedule.places[x], whole.slice(params["starts"], x.shape, params["steps"]))
