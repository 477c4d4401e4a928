/* fedloc/model/tracking.py gives the reason for each step and each number. */
#include "fedloc_track.h"

#include <math.h>
#include <string.h>

#define USUAL_INTERVAL_S 5.0
#define FORGET_S 120.0
#define RADIUS_IN_SIGMAS 2.15
#define TURN_S 40.0
#define WANDER_M2_S 3.0
#define SURPRISE 2.0
#define SETTLE_S 30.0
#define AVERAGE_S 60.0
#define LEAVE_RADII 0.03
#define MOST_CREDIT_S 25.0
#define LONGEST_VOTE_S 10.0
#define STATIONARY_RADII 0.7
#define FAST_CENTRE_S 10.0

static int same_text(const char *a, const char *b) { return a && b ? !strcmp(a, b) : a == b; }

static int leads(const fedloc_vote *vote, fedloc_label label) {
  const fedloc_label *winner = &vote->winner;
  return vote->held && winner->number == label.number && same_text(winner->first, label.first) && same_text(winner->second, label.second);
}

static void cast(fedloc_vote *vote, fedloc_label label, double weight_s) {
  vote->credit_s += leads(vote, label) ? weight_s : -weight_s;
  if (vote->credit_s < 0) *vote = (fedloc_vote){label, 1, weight_s};
  vote->credit_s = fmin(vote->credit_s, MOST_CREDIT_S);
}

static double apart(const double *a, const double *b) { return hypot(a[0] - b[0], a[1] - b[1]); }

static void weigh_rest(fedloc_track *t, const double *measured, double missed_m, double elapsed_s) {
  t->rest_lead_m += (missed_m - apart(measured, t->rest) - t->rest_lead_m) * fmin(elapsed_s / SETTLE_S, 1);
  if (t->rest_lead_m < -LEAVE_RADII * t->radius_m || apart(t->position, t->rest) > t->radius_m) {
    memcpy(t->rest, t->position, sizeof t->rest);
    t->rested_s = t->rest_lead_m = 0;
  } else if (elapsed_s > 0) {
    t->rested_s = fmin(t->rested_s + elapsed_s, AVERAGE_S);
    for (int k = 0; k < 2; k++) t->rest[k] += (measured[k] - t->rest[k]) * elapsed_s / (t->rested_s + elapsed_s);
  }
}

/* A Kalman filter of position and velocity. Returns whether the fix was a surprise. */
static int move(fedloc_track *t, const fedloc_fix *fix, double elapsed_s) {
  const double measured[2] = {fix->x_m, fix->y_m}, sigma_m = fix->radius_m / RADIUS_IN_SIGMAS;
  if (!t->moving) {
    memcpy(t->position, measured, sizeof measured);
    memcpy(t->rest, measured, sizeof measured);
    memcpy(t->centre, measured, sizeof measured);
    memcpy(t->fast_centre, measured, sizeof measured);
    t->moving = 1, t->pp = 1e6, t->vv = 1, t->radius_m = fix->radius_m;
  }
  const double kept = exp(-elapsed_s / TURN_S), reach_s = TURN_S * (1 - kept), new_speed = 1 - kept * kept;
  for (int k = 0; k < 2; k++) {
    t->position[k] += t->velocity[k] * reach_s;
    t->velocity[k] *= kept;
  }
  double pp = t->pp + 2 * reach_s * t->pv + reach_s * reach_s * t->vv + WANDER_M2_S * elapsed_s + new_speed * elapsed_s * elapsed_s / 3;
  const double pv = kept * (t->pv + reach_s * t->vv) + new_speed * elapsed_s / 2, vv = kept * kept * t->vv + new_speed;
  const double missed_m = apart(measured, t->position), noise = sigma_m * sigma_m;
  const double needed = missed_m * missed_m / 2 / SURPRISE - noise;
  const int surprised = needed > pp;
  pp = fmax(pp, needed);
  const double total = pp + noise + 1e-9;
  for (int k = 0; k < 2; k++) {
    const double error = measured[k] - t->position[k];
    t->position[k] += pp / total * error;
    t->velocity[k] += pv / total * error;
    t->centre[k] += (t->position[k] - t->centre[k]) * fmin(elapsed_s / AVERAGE_S, 1);
    t->fast_centre[k] += (t->position[k] - t->fast_centre[k]) * fmin(elapsed_s / FAST_CENTRE_S, 1);
  }
  t->roamed_m += (apart(t->position, t->centre) - t->roamed_m) * fmin(elapsed_s / SETTLE_S, 1);
  t->pp = pp - pp * pp / total, t->pv = pv - pp * pv / total, t->vv = vv - pv * pv / total;
  t->radius_m += pp / total * (fix->radius_m - t->radius_m);
  weigh_rest(t, measured, missed_m, elapsed_s);
  return surprised;
}

static const double *get_output_position(const fedloc_track *t) { return t->rested_s > SETTLE_S ? t->rest : t->position; }

static int is_moving(const fedloc_track *t) {
  return t->rested_s <= SETTLE_S && fmax(t->roamed_m, apart(t->fast_centre, t->centre)) > t->radius_m;
}

/* `point` lies in `room`. It is NULL for a room without coordinates. */
static void vote_on_room(fedloc_track *t, const char *room, const double *point, double vote_s, int is_vote_stale) {
  const fedloc_label candidate = {room, NULL, point != NULL};
  if (is_vote_stale) {
    memset(&t->room, 0, sizeof t->room);
  } else if (!leads(&t->room, candidate) && point && t->room.winner.number) {
    const double distance = fmin(apart(get_output_position(t), t->room_point) / (STATIONARY_RADII * t->radius_m), 1);
    vote_s *= distance * distance;
  }
  cast(&t->room, candidate, vote_s);
  if (point && leads(&t->room, candidate)) memcpy(t->room_point, point, sizeof t->room_point);
}

static void filter_estimate(fedloc_track *t, const fedloc_fix *fix, double elapsed_s) {
  const fedloc_label level = {fix->building, fix->floor, 0};
  const double measured[2] = {fix->x_m, fix->y_m}, vote_s = fmin(fmax(elapsed_s, 1), LONGEST_VOTE_S);
  const int has_jumped = fix->has_position && move(t, fix, elapsed_s), led = leads(&t->level, level);
  cast(&t->level, level, has_jumped ? 3 * vote_s : vote_s);
  const int is_same_floor = leads(&t->level, level), is_vote_stale = (is_same_floor && !led) || is_moving(t);
  const double *position = get_output_position(t);
  const char *room = NULL;
  if (fix->has_position && fix->model) room = fedloc_find_room(fix->model, t->level.winner.first, t->level.winner.second, position[0], position[1]);
  if (room) vote_on_room(t, room, position, vote_s, is_vote_stale);
  else if (is_same_floor) vote_on_room(t, fix->room, fix->has_position ? measured : NULL, vote_s, is_vote_stale);
}

void fedloc_track_update(fedloc_track *t, double elapsed_s, fedloc_fix *fix) {
  if (!t->is_started || !(elapsed_s >= 0 && elapsed_s <= FORGET_S)) {
    memset(t, 0, sizeof *t);
    t->is_started = 1;
    elapsed_s = USUAL_INTERVAL_S;
  }
  const int is_known = fix->status == FEDLOC_OK;
  if (is_known == t->was_known || !t->level.held) t->status = fix->status;
  t->was_known = is_known;
  t->since_known_s += elapsed_s;
  if (is_known) {
    filter_estimate(t, fix, t->since_known_s);
    t->since_known_s = 0;
  }

  *fix = (fedloc_fix){t->status, 0, NULL, NULL, NULL, 0, 0, 0, fix->model};
  if (fix->status != FEDLOC_OK) return;
  fix->building = t->level.winner.first, fix->floor = t->level.winner.second, fix->room = t->room.winner.first;
  fix->has_position = t->room.winner.number;
  if (fix->has_position) {
    const double *shown = get_output_position(t);
    fix->x_m = shown[0], fix->y_m = shown[1];
    fix->radius_m = (float)fmax(hypot(t->radius_m, apart(shown, t->position)), fix->room ? apart(shown, t->room_point) : 0);
  }
}
