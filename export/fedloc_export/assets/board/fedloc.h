/* Offline WiFi positioning on a board. C99, no heap, no globals.
 *
 *   fedloc_load(&model, blob, size);                          check model.bin, and point into it
 *   ... give model.tflite to TensorFlow Lite Micro ...
 *   status = fedloc_prepare(&model, readings, count, input);  fill the interpreter's input
 *   ... invoke it ...
 *   fedloc_decode(&model, status, outputs, &fix);             its outputs, in order
 */
#ifndef FEDLOC_H
#define FEDLOC_H

#include <stddef.h>
#include <stdint.h>

#ifdef __GNUC__
#define FEDLOC_ALIGNED __attribute__((aligned(16)))
#else
#define FEDLOC_ALIGNED /* align the blob to 16 bytes in your compiler's way */
#endif

#ifdef __cplusplus
extern "C" {
#endif

enum { FEDLOC_OK = 0, FEDLOC_TOO_LITTLE = 1, FEDLOC_ELSEWHERE = 2 };
enum { FEDLOC_LOADED = 0, FEDLOC_NOT_A_MODEL, FEDLOC_OTHER_FORMAT, FEDLOC_DAMAGED };
enum { FEDLOC_BUILDINGS, FEDLOC_FLOORS, FEDLOC_ROOMS, FEDLOC_PLACES, FEDLOC_XY, FEDLOC_HEADS };
enum { FEDLOC_FORMAT = 2, FEDLOC_SECTIONS = 14 };

/* The start of model.bin, little-endian. Positions count from the origin. */
typedef struct {
  uint32_t magic, format, size, checksum; /* "FLOC"; the CRC-32 is of all that follows it */
  uint32_t model_version, arena_bytes, multiply_adds;
  uint32_t aps, bssids, radios_needed, outlines, corners;
  uint32_t classes[FEDLOC_HEADS]; /* the size of each output; the model lacks those of size 0 */
  int32_t origin_x_m, origin_y_m, position_zero;
  float position_step, anchor_step_m, cell_m, foreign_ratio, radius_scale, min_radius_m;
  struct { uint32_t offset, size; } sections[FEDLOC_SECTIONS]; /* as in fedloc_model */
} fedloc_header;

/* It points into the blob, which must stay where it is. */
typedef struct {
  fedloc_header header;
  const uint8_t *bssids; /* six bytes each, sorted */
  const uint16_t *ap_of_bssid;
  const uint8_t *peak_levels;
  const uint16_t *radios;
  const int8_t *input_of_level;
  const float *evidence_of_level;
  const int16_t *anchors; /* x and y of each place, in steps */
  const uint8_t *place_buildings;
  const int16_t *room_table;    /* has coordinates, building, floor */
  const int16_t *outline_table; /* building, floor, corners */
  const float *corners_m;
  const uint32_t *name_offsets; /* of buildings, floors, rooms and outlines */
  const char *names;
  const uint8_t *tflite;
  uint32_t tflite_bytes, outputs, output_sizes[FEDLOC_HEADS];
} fedloc_model;

typedef struct {
  uint8_t bssid[6];
  int8_t dbm;
} fedloc_reading;

typedef struct {
  int status;       /* anything but FEDLOC_OK is "unknown" */
  int has_position; /* 0 in a room that was surveyed without coordinates */
  const char *building, *floor, *room; /* UTF-8 in the blob, or NULL */
  double x_m, y_m;  /* in the survey's own frame */
  float radius_m;   /* holds the true position nine times in ten */
  const fedloc_model *model; /* whose room outlines the tracker uses, or NULL */
} fedloc_fix;

/* `size` may be more than the blob's. It checks every size, offset and index but those within the
 * TFLite model, so load only blobs that you trust, and compare the interpreter's tensors with
 * `header.aps` and `output_sizes`. */
int fedloc_load(fedloc_model *model, const void *blob, size_t size);

/* Pass every AP of the scan once, also those that the model may not know. */
int fedloc_prepare(const fedloc_model *model, const fedloc_reading *readings, size_t count, int8_t *input);

/* An unknown fix has no place. */
void fedloc_decode(const fedloc_model *model, int status, const int8_t *const *outputs, fedloc_fix *fix);

/* The same, but with the likeliest place even then. This is what the tracker takes. */
void fedloc_guess(const fedloc_model *model, int status, const int8_t *const *outputs, fedloc_fix *fix);

/* The name of the smallest room outline that contains the point, or NULL. `building` and `floor`
 * are those of a fix from the same model. */
const char *fedloc_find_room(const fedloc_model *model, const char *building, const char *floor, double x_m, double y_m);

#ifdef __cplusplus
}
#endif
#endif
