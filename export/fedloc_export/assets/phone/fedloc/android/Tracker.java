package fedloc.android;

import java.util.Arrays;
import java.util.List;
import java.util.Map;
import java.util.Objects;

/** Follows one device from scan to scan. fedloc/model/tracking.py gives the reason for each number. */
public final class Tracker {
  private static final double USUAL_INTERVAL_S = 5, FORGET_S = 120, STATIONARY_RADII = 0.7;
  private static final double MOST_CREDIT_S = 25, LONGEST_VOTE_S = 10;

  private double timeS = Double.NaN, sinceKnownS;
  private Motion motion;
  private Vote<List<String>> level;
  private Vote<List<Object>> room;
  /** The latest point known to lie in the winning room, or null if it has no coordinates. */
  private double[] roomPoint;
  private String reason;
  private boolean wasKnown;

  /** `nowS` is when the scan was taken, on any steady clock. The model may change between calls. */
  public Fix update(Localizer localizer, Map<String, Integer> scan, double nowS) {
    Fix guess = localizer.guess(scan);
    double elapsedS = nowS - timeS;
    timeS = nowS;
    if (!(elapsedS >= 0 && elapsedS <= FORGET_S)) {
      motion = null;
      level = new Vote<>();
      sinceKnownS = 0;
      elapsedS = USUAL_INTERVAL_S;
    }
    if (guess.isKnown() == wasKnown || level.winner == null) reason = guess.reason;
    wasKnown = guess.isKnown();
    sinceKnownS += elapsedS;
    if (guess.isKnown()) {
      filterEstimate(localizer, guess, sinceKnownS);
      sinceKnownS = 0;
    }
    if (reason != null) return new Fix(reason, null, null, null, null, 0, 0, 0, guess.modelVersion).shown();

    String name = (String) room.winner.get(0);
    double[] shown = roomPoint != null ? motion.shown() : new double[] {Double.NaN, Double.NaN, Double.NaN};
    if (name != null && roomPoint != null) shown[2] = Math.max(shown[2], Motion.apart(shown, roomPoint));
    List<String> at = level.winner;
    return new Fix(null, at.get(0), at.get(1), at.get(2), name, shown[0], shown[1], shown[2], guess.modelVersion);
  }

  private void filterEstimate(Localizer localizer, Fix guess, double elapsedS) {
    double voteS = Math.min(Math.max(elapsedS, 1), LONGEST_VOTE_S);
    if (guess.hasPosition() && motion == null) motion = new Motion(guess);
    boolean hasJumped = guess.hasPosition() && motion.update(guess, elapsedS);
    List<String> was = level.winner, here = Arrays.asList(guess.building, guess.floor, guess.floorName);
    level.cast(here, hasJumped ? 3 * voteS : voteS);
    boolean isVoteStale = !level.winner.equals(was) || (motion != null && motion.isWalking());
    double[] position = guess.hasPosition() ? motion.shown() : null;
    String outline = position == null ? null : localizer.findRoom(level.winner.get(0), level.winner.get(1), position[0], position[1]);
    if (outline != null) voteOnRoom(outline, position, voteS, isVoteStale);
    else if (level.winner.equals(here)) voteOnRoom(guess.room, guess.hasPosition() ? new double[] {guess.x, guess.y} : null, voteS, isVoteStale);
  }

  /** `point` lies in the room `name`. It is null for a room without coordinates. */
  private void voteOnRoom(String name, double[] point, double voteS, boolean isVoteStale) {
    List<Object> candidate = Arrays.<Object>asList(name, point != null);
    if (isVoteStale) room = new Vote<>();
    else if (!candidate.equals(room.winner) && point != null && roomPoint != null) {
      voteS *= Math.pow(Math.min(Motion.apart(motion.shown(), roomPoint) / (STATIONARY_RADII * motion.radiusM), 1), 2);
    }
    room.cast(candidate, voteS);
    if (candidate.equals(room.winner)) roomPoint = point;
  }

  /** The winner gains credit while scans agree, up to a limit, and spends it while they do not. */
  private static final class Vote<T> {
    private double creditS;
    T winner;

    void cast(T label, double weightS) {
      creditS += Objects.equals(label, winner) ? weightS : -weightS;
      if (creditS < 0) {
        winner = label;
        creditS = weightS;
      }
      creditS = Math.min(creditS, MOST_CREDIT_S);
    }
  }

  /** A Kalman filter of position and velocity, and the mean position while the device is still. */
  private static final class Motion {
    private static final double RADIUS_IN_SIGMAS = 2.15, TURN_S = 40, WANDER_M2_S = 3, SURPRISE = 2;
    private static final double SETTLE_S = 30, AVERAGE_S = 60, LEAVE_RADII = 0.03, FAST_CENTRE_S = 10;

    private final double[] position, centre, fastCentre, velocity = new double[2];
    private double[] rest;
    private double pp = 1e6, pv, vv = 1, restLeadM, restedS, roamedM, radiusM;

    Motion(Fix first) {
      position = new double[] {first.x, first.y};
      rest = position.clone();
      centre = position.clone();
      fastCentre = position.clone();
      radiusM = first.radius;
    }

    boolean isWalking() {
      return restedS <= SETTLE_S && Math.max(roamedM, apart(fastCentre, centre)) > radiusM;
    }

    /** x, y and the radius. */
    double[] shown() {
      double[] point = restedS > SETTLE_S ? rest : position;
      return new double[] {point[0], point[1], Math.hypot(radiusM, apart(point, position))};
    }

    /** Whether the fix was a surprise. */
    boolean update(Fix fix, double elapsedS) {
      double[] measured = {fix.x, fix.y};
      double kept = Math.exp(-elapsedS / TURN_S), reachS = TURN_S * (1 - kept), newSpeed = 1 - kept * kept;
      for (int k = 0; k < 2; k++) {
        position[k] += velocity[k] * reachS;
        velocity[k] *= kept;
      }
      pp += 2 * reachS * pv + reachS * reachS * vv + WANDER_M2_S * elapsedS + newSpeed * elapsedS * elapsedS / 3;
      pv = kept * (pv + reachS * vv) + newSpeed * elapsedS / 2;
      vv = kept * kept * vv + newSpeed;
      double missedM = apart(measured, position), noise = Math.pow(fix.radius / RADIUS_IN_SIGMAS, 2);
      double needed = missedM * missedM / 2 / SURPRISE - noise;
      boolean surprised = needed > pp;
      pp = Math.max(pp, needed);
      double total = pp + noise + 1e-9, gain = pp / total;
      for (int k = 0; k < 2; k++) {
        double error = measured[k] - position[k];
        position[k] += gain * error;
        velocity[k] += pv / total * error;
        centre[k] += (position[k] - centre[k]) * Math.min(elapsedS / AVERAGE_S, 1);
        fastCentre[k] += (position[k] - fastCentre[k]) * Math.min(elapsedS / FAST_CENTRE_S, 1);
      }
      roamedM += (apart(position, centre) - roamedM) * Math.min(elapsedS / SETTLE_S, 1);
      vv -= pv * pv / total;
      pv -= gain * pv;
      pp -= gain * pp;
      radiusM += gain * (fix.radius - radiusM);
      weighRest(measured, missedM, elapsedS);
      return surprised;
    }

    private void weighRest(double[] measured, double missedM, double elapsedS) {
      restLeadM += (missedM - apart(measured, rest) - restLeadM) * Math.min(elapsedS / SETTLE_S, 1);
      if (restLeadM < -LEAVE_RADII * radiusM || apart(position, rest) > radiusM) {
        rest = position.clone();
        restedS = restLeadM = 0;
      } else if (elapsedS > 0) {
        restedS = Math.min(restedS + elapsedS, AVERAGE_S);
        for (int k = 0; k < 2; k++) rest[k] += (measured[k] - rest[k]) * elapsedS / (restedS + elapsedS);
      }
    }

    private static double apart(double[] a, double[] b) {
      return Math.hypot(a[0] - b[0], a[1] - b[1]);
    }
  }
}
