/* Following a device from fix to fix, as fedloc's Tracker does. Start with a track of all zeros,
 * and again whenever the model changes. */
#ifndef FEDLOC_TRACK_H
#define FEDLOC_TRACK_H

#include "fedloc.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct {
  const char *first, *second;
  int number;
} fedloc_label;

typedef struct {
  fedloc_label winner;
  int held;
  double credit_s;
} fedloc_vote;

typedef struct {
  int moving; /* whether the rest is set */
  double position[2], velocity[2], rest[2], centre[2], fast_centre[2];
  double pp, pv, vv; /* the variances of position and velocity, and their covariance */
  double rest_lead_m, rested_s, roamed_m, radius_m;
  fedloc_vote level, room;
  double room_point[2]; /* the latest point known to lie in the winning room */
  double since_known_s;
  int is_started, was_known, status;
} fedloc_track;

/* `fix` comes from fedloc_guess, and becomes the fix to show. */
void fedloc_track_update(fedloc_track *track, double elapsed_s, fedloc_fix *fix);

#ifdef __cplusplus
}
#endif
#endif
