"""Minimum cuts by push-relabel. Most are tiny, and take less time than importing a graph library would."""

from __future__ import annotations

from collections import deque


class MinCut:
    """Vertices that each keep or switch, at costs. `switching` gives the cheapest set, and of those the smallest."""

    def __init__(self) -> None:
        self._excess: list[int] = []  # what switching costs; if negative, what it saves
        self._arcs: list[dict[int, int]] = []  # the capacity that is left

    def vertex(self, cost_of_switching: int = 0) -> int:
        self._excess.append(cost_of_switching)
        self._arcs.append({})
        return len(self._arcs) - 1

    def charge_if_any(self, vertices: list[int], switch: bool, price: int) -> None:
        """Charge `price` once if any of these switches; or, with `switch` false, if any of them keeps."""
        hub = self.vertex() if len(vertices) > 2 else vertices[0]
        self._excess[hub] += price if switch else -price
        for other in vertices:
            if other != hub:
                keeps, switches = (hub, other) if switch else (other, hub)
                self._arcs[keeps][switches] = self._arcs[keeps].get(switches, 0) + price
                self._arcs[switches].setdefault(keeps, 0)

    def _distances(self) -> tuple[list[int], list[int]]:
        """How far each vertex is from one that can still absorb flow, and those that reach one, nearest first."""
        arcs = self._arcs
        unreached = len(self._arcs)
        distance = [0 if excess < 0 else unreached for excess in self._excess]
        reached = [vertex for vertex, steps in enumerate(distance) if not steps]
        for vertex in reached:
            for other in arcs[vertex]:
                if distance[other] == unreached and arcs[other][vertex]:
                    distance[other] = distance[vertex] + 1
                    reached.append(other)
        return distance, reached

    def switching(self) -> set[int]:
        arcs = self._arcs
        excess = self._excess
        while True:
            height, reached = self._distances()
            active = deque(vertex for vertex in reversed(reached) if excess[vertex] > 0)
            if not active:
                return set(reached)
            work = sum(map(len, arcs))  # local heights go stale, so after this much work they are found anew
            while active and work > 0:
                vertex = active.popleft()
                lowest = len(arcs)
                work -= len(arcs[vertex]) // 4 + 1
                for other, room in arcs[vertex].items():
                    if room and height[other] >= height[vertex]:
                        lowest = min(lowest, height[other])
                    elif room:
                        amount = min(room, excess[vertex])
                        arcs[vertex][other] -= amount
                        arcs[other][vertex] += amount
                        excess[vertex] -= amount
                        excess[other] += amount
                        if 0 < excess[other] <= amount:
                            active.append(other)
                        if not excess[vertex]:
                            break
                else:
                    height[vertex] = lowest + 1
                    if lowest < len(arcs):
                        active.append(vertex)
