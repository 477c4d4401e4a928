// Geometry of room outlines. The server validates the same in fedloc.surveys.outlines.

/** Return 1 if `point` is left of the edge, -1 if it is right of it, and 0 if it is collinear. */
function getSide([[x0, y0], [x1, y1]], [x, y]) {
  return Math.sign((x1 - x0) * (y - y0) - (y1 - y0) * (x - x0));
}

function straddlesLine(edge, line) {
  return getSide(line, edge[0]) * getSide(line, edge[1]) <= 0;
}

function isBefore(first, second, axis) {
  return Math.max(first[0][axis], first[1][axis]) < Math.min(second[0][axis], second[1][axis]);
}

function edgesIntersect(first, second) {
  const areBoundsDisjoint = [0, 1].some((axis) => isBefore(first, second, axis) || isBefore(second, first, axis));
  return !areBoundsDisjoint && straddlesLine(first, second) && straddlesLine(second, first);
}

/** Return whether two non-adjacent edges of the closed polygon `corners` cross or touch. */
export function isSelfIntersecting(corners) {
  const edges = corners.map((corner, index) => [corners.at(index - 1), corner]);
  return edges.some((edge, index) => edges.slice(index + 2, index ? undefined : -1).some((other) => edgesIntersect(edge, other)));
}

/** Return whether `corners` lie on one line. The first two must differ. */
export function areCollinear(corners) {
  return corners.every((corner) => getSide(corners, corner) === 0);
}
